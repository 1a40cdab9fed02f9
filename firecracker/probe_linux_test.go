package firecracker

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

func TestEachObstacleIsToldApart(t *testing.T) {
	dir := t.TempDir()
	missing := filepath.Join(dir, "missing")
	t.Setenv("PATH", dir)
	t.Setenv("SANDBOX_BOOT_TIMEOUT", "soon")
	withoutJailer := &host{Options: Options{Binary: "/bin/sh"}}
	withoutKernel := &host{Options: Options{Kernel: missing}}
	obstacles := map[string]error{
		"firecracker is not installed; install firecracker and jailer":    new(host).findPrograms(),
		"jailer is not installed; install firecracker and jailer":         withoutJailer.findPrograms(),
		"there is no usable " + missing + "; load kvm_intel":              checkKVM(missing),
		"there is no kernel at " + missing + "; install a distribution's": withoutKernel.findKernels(),
		`SANDBOX_BOOT_TIMEOUT is "soon"`:                                  new(host).findTimeout(),
		// Not even root may write to this file.
		"this user may not open /proc/sys/kernel/ostype; run as root, or join": checkKVM("/proc/sys/kernel/ostype"),
	}
	for want, err := range obstacles {
		var obstacle *provider.Obstacle
		require.ErrorAs(t, err, &obstacle, want)
		assert.Contains(t, obstacle.Error(), want)
	}
}

func TestAReleaseIsFoundAsItWasDownloaded(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	t.Setenv("XDG_DATA_HOME", dir)
	t.Setenv("SANDBOX_KERNEL", "")
	of := func(name, version string) string { return name + strings.Replace(releaseSuffix, "*", version, 1) }
	for _, name := range []string{
		of("firecracker", "1.9.0"), of("firecracker", "1.16.1"), of("firecracker", "1.16.1") + ".debug",
		of("jailer", "1.16.1"), of("jailer", "1.17.0"),
		"vmlinux-5.10.245", "vmlinux-6.1.155", "vmlinux-6.18.2", "vmlinux-6.18.2.config",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o755))
	}
	t.Chdir(dir)
	h := new(host)
	require.NoError(t, h.findPrograms())
	require.NoError(t, h.findKernels())
	found := strings.ReplaceAll(fmt.Sprint(h.Binary, " ", h.Jailer, h.kernels[:3]), dir+"/", "")
	assert.Equal(t, of("firecracker", "1.16.1")+" "+of("jailer", "1.16.1")+"[vmlinux-6.18.2 vmlinux-6.1.155 vmlinux-5.10.245]", found)
}

func TestABuildWithoutFiltersIsRefused(t *testing.T) {
	t.Setenv(acceptVariable, "")
	returning := func(action uint32) []byte { return encode(unix.SockFilter{Code: unix.BPF_RET, K: action}) }
	start := slices.Concat([]byte("code"), encode(unix.SockFilter{Code: unix.BPF_ABS, K: 4}),
		encode(unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ, Jf: 1, K: unix.AUDIT_ARCH_X86_64}),
		returning(unix.SECCOMP_RET_ALLOW), returning(unix.SECCOMP_RET_KILL_THREAD))
	h := &host{Options: Options{Binary: filepath.Join(t.TempDir(), "firecracker")}}
	check := func(program ...[]byte) (err error) {
		require.NoError(t, os.WriteFile(h.Binary, slices.Concat(program...), 0o755))
		h.hasSeccomp, err = hasSeccompFilters(h.Binary)
		require.NoError(t, err)
		return h.checkSeccomp()
	}
	assert.NoError(t, check(start, []byte("more code"), start, returning(unix.SECCOMP_RET_TRAP)))
	assert.ErrorContains(t, check(start, []byte("the rest"), returning(unix.SECCOMP_RET_TRAP)), "has no seccomp filters")
	h.WithoutSeccomp = true
	assert.NoError(t, check(start))
}

func TestTheConsoleIsBounded(t *testing.T) {
	c := new(console)
	for range 1000 {
		_, _ = c.Write(make([]byte, 4096))
	}
	assert.LessOrEqual(t, len(c.tail), 2*maxConsole)
}

func TestVersionsAreChecked(t *testing.T) {
	program := func(says string) string {
		path := filepath.Join(t.TempDir(), "program")
		require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\necho "+says+"; echo; echo more\n"), 0o755))
		return path
	}
	for _, c := range []struct{ monitor, jailer, refusal string }{
		{"Firecracker v1.16.1", "Jailer v1.16.1", ""},
		{"Firecracker v1.17.0-dev", "Jailer v1.17.0-dev", ""},
		{"Firecracker v2.0.0", "", ""},
		{"Firecracker v1.16.0", "Jailer v1.16.0", "version 1.16.0, in which"},
		{"Firecracker v1.9.2", "Jailer v1.9.2", "1.16.1 or later"},
		{"Firecracker v1.16.2", "Jailer v1.16.1", "is 1.16.1; install both from one release"},
		{"Firecracker vague", "", "is not Firecracker"},
		{"Firecracker v1.16.1", "1.16.1", "is not Jailer"},
	} {
		h := &host{Options: Options{Binary: program(c.monitor), Jailer: program(c.jailer), WithoutJailer: c.jailer == ""}}
		version, err := h.version(t.Context())
		if c.refusal == "" {
			assert.NoError(t, err)
			assert.Equal(t, c.monitor, version)
		} else if assert.ErrorIs(t, err, errors.ErrUnsupported, c) {
			assert.ErrorContains(t, err, c.refusal)
		}
	}
}
