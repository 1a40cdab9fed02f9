package bench

import (
	"crypto/rand"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testenv"
)

// newRootfs returns a directory with a static busybox.
func newRootfs(b *testing.B) string {
	dir := testenv.TempDir(b)
	require.NoError(b, os.Chmod(dir, 0o755))
	program, err := os.ReadFile(testenv.Tool(b, "busybox"))
	require.NoError(b, err)
	require.NoError(b, os.Mkdir(filepath.Join(dir, "bin"), 0o755))
	require.NoError(b, os.WriteFile(filepath.Join(dir, "bin", "busybox"), program, 0o755))
	for _, applet := range []string{"sh", "true", "sleep", "dd"} {
		require.NoError(b, os.Symlink("busybox", filepath.Join(dir, "bin", applet)))
	}
	return dir
}

// A bare runtime has the bundle that its own `spec` command makes: no limits,
// no user namespace, no seccomp filter and a read-only root.
type bare struct {
	b            *testing.B
	args         []string
	root, bundle string
}

func newBare(b *testing.B, program string, process ...string) bare {
	r := bare{b: b, root: testenv.TempDir(b), bundle: testenv.TempDir(b)}
	r.args = []string{testenv.Tool(b, program), "--root", r.root}
	if program == "runsc" {
		r.args = append(r.args, "--network=none")
		b.Cleanup(func() { _ = unix.Unmount(filepath.Join(r.root, "null-netns"), unix.MNT_DETACH) })
	}
	r.run("spec")
	path := filepath.Join(r.bundle, "config.json")
	data, err := os.ReadFile(path)
	require.NoError(b, err)
	var spec specs.Spec
	require.NoError(b, json.Unmarshal(data, &spec))
	spec.Root.Path, spec.Process.Args, spec.Process.Terminal = newRootfs(b), process, false
	data, err = json.Marshal(spec)
	require.NoError(b, err)
	require.NoError(b, os.WriteFile(path, data, 0o644))
	return r
}

func (r bare) run(args ...string) {
	cmd := exec.Command(r.args[0], append(r.args[1:], args...)...) //nolint:noctx // it also runs in clean-ups
	cmd.Dir, cmd.Stderr = r.bundle, os.Stderr
	require.NoError(r.b, cmd.Run())
}

func newID() string { return "bench-" + rand.Text() }
