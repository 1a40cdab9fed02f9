package bench

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// A commandLine runs whole processes, as a user with a home and a state directory of their own.
type commandLine struct {
	b *testing.B
	// programs has the command and its agent.
	programs, home, state string
}

func newCommandLine(b *testing.B, programs string) commandLine {
	return commandLine{b: b, programs: programs, home: b.TempDir(), state: testenv.TempDir(b)}
}

func (c commandLine) running(program string, args ...string) benchSide {
	env := []string{
		"HOME=" + c.home, "SANDBOX_STATE_DIR=" + c.state,
		"PATH=" + filepath.Dir(testenv.Tool(c.b, "runsc")) + ":" + os.Getenv("PATH"),
	}
	return always(func() {
		cmd := exec.CommandContext(c.b.Context(), program, args...)
		cmd.Dir, cmd.Env = c.home, env
		output, err := cmd.CombinedOutput()
		require.NoError(c.b, err, "%s", output)
	})
}

// sandbox runs the command under test.
func (c commandLine) sandbox(args ...string) benchSide {
	return c.running(filepath.Join(c.programs, "sandbox"), args...)
}

// runscDo runs `true` over this machine's own programs, with an overlay and no network.
func (c commandLine) runscDo() benchSide {
	state := testenv.TempDir(c.b)
	c.b.Cleanup(func() { _ = unix.Unmount(filepath.Join(state, "null-netns"), unix.MNT_DETACH) })
	return c.running(testenv.Tool(c.b, "runsc"), "--root", state, "--network=none", "do", "true")
}

// BenchmarkCommandLine times whole processes. On gVisor each runs over this machine's own programs, and on runc over
// a small directory.
func BenchmarkCommandLine(b *testing.B) {
	testenv.NeedRoot(b)
	programs := buildPrograms(b)
	onGVisor := []string{"run", "--provider", "gvisor", "--", "true"}
	b.Run("sandbox-runtime", func(b *testing.B) {
		c := newCommandLine(b, programs)
		comparedWith("sandbox-runtime").faster(3).
			compare(b, c.sandbox(onGVisor...), c.running(testenv.Peer(b, "node_modules/.bin/srt"), "true"))
	})
	b.Run("gvisor", func(b *testing.B) {
		c := newCommandLine(b, programs)
		comparedWith("runsc do").atMost(1.3).compare(b, c.sandbox(onGVisor...), c.runscDo())
	})
	b.Run("runc", func(b *testing.B) {
		c, rootfs := newCommandLine(b, programs), newRootfs(b)
		comparedWith("podman run").faster(3).compare(b,
			c.sandbox("run", "--provider", "runc", "--image", "dir:"+rootfs, "--", "true"), newPodman(b, rootfs).coldStart())
	})
}
