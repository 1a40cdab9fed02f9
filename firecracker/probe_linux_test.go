package firecracker

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
		"there is no kernel at " + missing + "; install a distribution's": withoutKernel.findKernel(),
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

func TestAKernelIsFoundBesideTheBinary(t *testing.T) {
	t.Setenv("SANDBOX_KERNEL", "")
	dir := t.TempDir()
	for _, name := range []string{"vmlinux-6.1.config", "vmlinux-6.1.x"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o644))
	}
	h := &host{Options: Options{Binary: filepath.Join(dir, "firecracker")}}
	require.NoError(t, h.findKernel())
	assert.Equal(t, filepath.Join(dir, "vmlinux-6.1.x"), h.Kernel)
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
