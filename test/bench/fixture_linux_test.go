package bench

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
	"github.com/sandbox/sandbox/snapshot"
)

const (
	mebibyte    = 1 << 20
	workPackage = "github.com/sandbox/sandbox/test/bench/testdata/work"
)

// An engine is a provider under a manager. The manager has the default settings, except for a budget that allows
// many idle sandboxes.
type engine struct {
	b *testing.B
	// program is the OCI runtime that the provider runs, if any.
	program  string
	provider provider.Provider
	manager  *sandbox.Manager
	stateDir string
	spec     sandbox.Spec
}

func newEngine(b *testing.B, program string, p provider.Provider) engine {
	return engine{
		b:        b,
		program:  program,
		provider: p,
		spec:     sandbox.Spec{Isolation: p.Isolation()},
	}.withConfig(sandbox.Config{})
}

// withConfig returns the engine under a new manager that has cfg.
func (e engine) withConfig(cfg sandbox.Config) engine {
	cfg.Providers, cfg.Budget.Overcommit = []provider.Provider{e.provider}, 1000
	cfg.StateDir, cfg.CacheDir = testenv.TempDir(e.b), testenv.CacheDir(e.b)
	m, err := sandbox.Open(e.b.Context(), cfg)
	require.NoError(e.b, err)
	e.b.Cleanup(func() { m.Close() })
	e.manager, e.stateDir = m, cfg.StateDir
	return e
}

func onRuntime(b *testing.B, program string) engine {
	testenv.NeedRoot(b)
	p := runc.New(runc.Options{})
	if program == "runsc" {
		p = gvisor.New(gvisor.Options{Binary: testenv.Tool(b, program)})
	}
	e := newEngine(b, program, p)
	e.spec.Image = "dir:" + newRootfs(b)
	return e
}

func onEachEngine(b *testing.B, run func(*testing.B, engine)) {
	b.Run("runc", func(b *testing.B) { run(b, onRuntime(b, "runc")) })
	b.Run("gvisor", func(b *testing.B) { run(b, onRuntime(b, "runsc")) })
}

// pick returns the first on runc, and the second on gVisor.
func pick[T any](e engine, onRunc, onRunsc T) T {
	if e.program == "runc" {
		return onRunc
	}
	return onRunsc
}

// newRootfs returns a directory with a static busybox, and the program in testdata.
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
	require.NoError(b, gobuild.Build(b.Context(), workPackage, filepath.Join(dir, "bin", "work"), false))
	return dir
}

// rootfs returns the directory that is the image of an engine from onRuntime.
func (e engine) rootfs() string { return strings.TrimPrefix(e.spec.Image, "dir:") }

// buildPrograms returns a directory that has the command and its agent.
func buildPrograms(b *testing.B) string {
	dir := testenv.TempDir(b)
	for _, name := range []string{"sandbox", "sandbox-agent"} {
		require.NoError(b,
			gobuild.Build(b.Context(), "github.com/sandbox/sandbox/cmd/"+name, filepath.Join(dir, name), false))
	}
	return dir
}

func (e engine) create() sandbox.Sandbox {
	sb, err := e.manager.Create(e.b.Context(), e.spec)
	require.NoError(e.b, err)
	return sb
}

func (e engine) close(sb sandbox.Sandbox) { require.NoError(e.b, sb.Close()) }

func (e engine) exec(sb sandbox.Guest, cmd sandbox.Cmd) {
	result, err := sb.Exec(e.b.Context(), cmd)
	require.NoError(e.b, err)
	require.Zero(e.b, result.ExitCode, "%s%s", result.Stdout, result.Stderr)
}

var runTrue = sandbox.Cmd{Args: []string{"true"}}

func work(what string, size int) []string { return []string{"work", what, fmt.Sprint(size)} }

// cycle creates a sandbox, runs cmd and closes the sandbox.
func (e engine) cycle(cmd sandbox.Cmd) benchSide {
	return always(func() {
		sb := e.create()
		e.exec(sb, cmd)
		e.close(sb)
	})
}

func (e engine) store() *snapshot.Store {
	store, err := e.manager.Snapshots()
	require.NoError(e.b, err)
	return store
}

func (e engine) save(dir string) snapshot.ID {
	id, err := e.store().Save(e.b.Context(), dir, snapshot.SaveOptions{})
	require.NoError(e.b, err)
	return id
}

func (e engine) snapshot(sb sandbox.Sandbox, opts sandbox.SnapshotOptions) snapshot.ID {
	id, err := sb.Snapshot(e.b.Context(), opts)
	require.NoError(e.b, err)
	return id
}

// discard frees a snapshot's space.
func (e engine) discard(id snapshot.ID) {
	require.NoError(e.b, e.store().Remove(e.b.Context(), id))
	_, err := e.store().Collect(e.b.Context())
	require.NoError(e.b, err)
}

func runOnHost(b *testing.B, program string, args ...string) string {
	cmd := exec.CommandContext(b.Context(), testenv.Tool(b, program), args...)
	cmd.Env = append(os.Environ(), "RESTIC_PASSWORD=dummy")
	output, err := cmd.CombinedOutput()
	require.NoError(b, err, "%s", output)
	return strings.TrimSpace(string(output))
}

// manyFiles returns a directory in which no two are alike.
func manyFiles(b *testing.B, count int) string {
	dir := testenv.TempDir(b)
	for i := range count {
		path := filepath.Join(dir, fmt.Sprint(i/10_000), fmt.Sprint(i/100%100), fmt.Sprint(i%100))
		require.NoError(b, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(b, os.WriteFile(path, fmt.Append(nil, i), 0o644))
	}
	return dir
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// copyExactly copies exactly size bytes, in pieces of the size that a guest's program uses.
func copyExactly(b *testing.B, to io.Writer, from io.Reader, size int) {
	n, err := io.CopyBuffer(struct{ io.Writer }{to}, io.LimitReader(from, int64(size)), make([]byte, 64<<10))
	require.NoError(b, err)
	require.EqualValues(b, size, n)
}
