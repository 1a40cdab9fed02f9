package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

const mountPoint, changedFile = "/tree", "/changed"

// goTree returns a copy of the Go distribution.
func goTree(b *testing.B) string {
	if testing.Short() {
		return manyFiles(b, 100)
	}
	dir := filepath.Join(testenv.TempDir(b), "go")
	runOnHost(b, "cp", "-aH", runOnHost(b, "go", "env", "GOROOT"), dir)
	return dir
}

// newRestic makes a repository, and returns a function that backs dir up into it, and one that removes it.
func newRestic(b *testing.B, dir string) (backUp, remove func()) {
	home := b.TempDir()
	options := []string{"--quiet", "--repo", home + "/repository", "--cache-dir", home + "/cache"}
	runOnHost(b, "restic", append(options, "init")...)
	return func() { runOnHost(b, "restic", append(options, "backup", dir)...) }, func() { os.RemoveAll(home) }
}

// firstSnapshot takes a tree, as a guest has written it, into an empty store. Of a persistent sandbox it takes the
// whole root, as a pause would.
func (e engine) firstSnapshot(dir string, mounts ...sandbox.Mount) benchSide {
	e.spec.Mounts = mounts
	opts := sandbox.SnapshotOptions{Dir: mountPoint}
	if e.spec.Persistence == sandbox.Filesystem {
		opts.Dir = ""
	}
	return func() (_, _ func()) {
		fresh := e.withConfig(sandbox.Config{})
		sb := fresh.create()
		require.NoError(e.b, sb.Files().CopyIn(e.b.Context(), dir, mountPoint))
		runOnHost(e.b, "sync")
		return func() { e.snapshot(sb, opts) }, func() { e.close(sb) }
	}
}

func BenchmarkFirstSnapshot(b *testing.B) {
	dir := goTree(b)
	against := func(mounts ...sandbox.Mount) func(*testing.B) {
		return func(b *testing.B) {
			onEachEngine(b, func(b *testing.B, e engine) {
				comparedWith("restic").faster(2).compare(b, e.firstSnapshot(dir, mounts...), func() (_, _ func()) {
					return newRestic(b, dir)
				})
			})
		}
	}
	b.Run("mount", against(sandbox.Mount{Path: mountPoint}))
	b.Run("root", against())
	b.Run("persistent/gvisor", func(b *testing.B) {
		comparedWith("restic").faster(2).compare(b, onRuntime(b, "runsc").persistent().firstSnapshot(dir),
			func() (_, _ func()) { return newRestic(b, dir) })
	})
}

// persistent returns the engine with a root that is saved under a name.
func (e engine) persistent() engine {
	e.spec.Name, e.spec.Persistence = "saved", sandbox.Filesystem
	return e
}

// secondSnapshot follows a change to one file of a mounted tree.
func (e engine) secondSnapshot(dir string) benchSide {
	e.spec.Mounts = []sandbox.Mount{{Snapshot: e.save(dir), Path: mountPoint}}
	sb := e.create()
	return func() (_, _ func()) {
		require.NoError(e.b, sb.Files().WriteFile(e.b.Context(), mountPoint+changedFile, fmt.Append(nil, time.Now()), 0))
		return func() { e.snapshot(sb, sandbox.SnapshotOptions{Dir: mountPoint}) }, nil
	}
}

func afterChange(b *testing.B, dir string, work func()) benchSide {
	return func() (_, _ func()) {
		require.NoError(b, os.WriteFile(dir+changedFile, fmt.Append(nil, time.Now()), 0o644))
		return work, nil
	}
}

func BenchmarkSecondSnapshot(b *testing.B) {
	dir := goTree(b)
	onEachEngine(b, func(b *testing.B, e engine) {
		backUp, _ := newRestic(b, dir)
		comparedWith("restic").faster(25).compare(b, e.secondSnapshot(dir), afterChange(b, dir, backUp))
	})
}

func BenchmarkSecondCapture(b *testing.B) {
	dir := goTree(b)
	newCapture := func() (capture, remove func()) {
		home := b.TempDir()
		store, err := snapshot.Open(home, snapshot.Options{})
		require.NoError(b, err)
		return func() {
			_, err := workspace.Capture(b.Context(), store, dir, workspace.Options{})
			require.NoError(b, err)
		}, func() { os.RemoveAll(home) }
	}
	again, _ := newCapture()
	comparedWith("the first").compare(b, afterChange(b, dir, again), newCapture)
}
