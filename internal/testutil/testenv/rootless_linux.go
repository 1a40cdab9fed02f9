package testenv

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testutil/gobuild"
)

const (
	module = "github.com/sandbox/sandbox"
	// ordinaryUser is an id that no account is likely to have.
	ordinaryUser = 61234
)

// progressLine matches the lines of a verbose test that would bury a failure.
var progressLine = regexp.MustCompile(`(?m)^\s*(=== [A-Z]+|--- PASS:) .*\n`)

// RunRootless runs body as an ordinary user, by running t's test again in another process. The user gets copies of
// the named tools, since root's directories may be unreadable.
func RunRootless(t *testing.T, body func(*testing.T), tools ...string) {
	if os.Geteuid() == ordinaryUser {
		body(t)
		return
	}
	NeedRoot(t)
	home := TempDir(t)
	bin := filepath.Join(home, "bin")
	require.NoError(t, os.Mkdir(bin, 0o755))
	for _, pkg := range []string{
		module + "/cmd/sandbox-agent",
		module + "/provider/providertest/internal/guest",
		module + "/provider/providertest/internal/fetch",
	} {
		require.NoError(t, gobuild.Build(t.Context(), pkg, filepath.Join(bin, gobuild.FileName(pkg, false)), false))
	}
	self, err := os.Executable()
	require.NoError(t, err)
	copyArgs := append([]string{"-RL", "-t", bin, self}, tools...)
	output, err := exec.CommandContext(t.Context(), "cp", copyArgs...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.NoError(t, os.Chown(home, ordinaryUser, ordinaryUser))

	run := "^" + strings.ReplaceAll(t.Name(), "/", "$/^") + "$"
	depth := strings.Count(t.Name(), "/") + 1
	if levels := strings.SplitN(flag.Lookup("test.run").Value.String(), "/", depth+1); len(levels) > depth {
		run += "/" + levels[depth] // which picks among the subtests
	}
	cmd := exec.CommandContext(t.Context(), filepath.Join(bin, filepath.Base(self)), "-test.v",
		"-test.run="+run, "-test.skip="+flag.Lookup("test.skip").Value.String())
	cmd.Dir = home
	cmd.Env = []string{
		"HOME=" + home, "TMPDIR=" + home, "PATH=" + bin + ":/usr/sbin:/usr/bin:/sbin:/bin", gobuild.Prebuilt + "=" + bin,
	}
	cmd.Env = append(cmd.Env, Strict+"="+os.Getenv(Strict))
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: ordinaryUser, Gid: ordinaryUser}}
	ran := make(chan error)
	go func() {
		// The thread is never unlocked, so it ends with this goroutine, and so does its mount namespace.
		runtime.LockOSThread()
		err := makeTUNAccessible()
		if err != nil {
			ran <- err
			return
		}
		output, err = cmd.CombinedOutput()
		ran <- err
	}()
	err = <-ran
	require.NoError(t, err, "%s", progressLine.ReplaceAll(output, nil))
	if !strings.Contains(string(output), "--- PASS: "+t.Name()+" ") {
		Skip(t, "without root:\n%s", output)
	}
}

// makeTUNAccessible gives the calling thread a mount namespace with a /dev/net/tun that anybody may open, as most
// distributions have.
func makeTUNAccessible() error {
	const device = "/dev/net/tun"
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", filepath.Dir(device), "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	if err := unix.Mknod(device, unix.S_IFCHR, int(unix.Mkdev(10, 200))); err != nil {
		return err
	}
	return os.Chmod(device, 0o666)
}
