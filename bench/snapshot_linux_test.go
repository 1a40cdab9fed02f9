package bench

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"runtime/metrics"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testenv"
	"github.com/sandbox/sandbox/snapshot"
)

func runOnHost(b *testing.B, program string, args ...string) string {
	cmd := exec.CommandContext(b.Context(), testenv.Tool(b, program), args...)
	cmd.Env = append(os.Environ(), "RESTIC_PASSWORD=dummy")
	output, err := cmd.CombinedOutput()
	require.NoError(b, err, "%s", output)
	return strings.TrimSpace(string(output))
}

// goTree returns a copy of the Go distribution.
func goTree(b *testing.B) string {
	dir := filepath.Join(testenv.TempDir(b), "go")
	runOnHost(b, "cp", "-aH", runOnHost(b, "go", "env", "GOROOT"), dir)
	runOnHost(b, "sync")
	return dir
}

// newRestic makes a repository, and returns a function that backs dir up into it.
func newRestic(b *testing.B, dir string) func() {
	options := []string{"--quiet", "--repo", b.TempDir(), "--cache-dir", b.TempDir()}
	runOnHost(b, "restic", append(options, "init")...)
	return func() { runOnHost(b, "restic", append(options, "backup", dir)...) }
}

func (e engine) store() *snapshot.Store {
	store, err := e.manager.Snapshots()
	require.NoError(e.b, err)
	return store
}

func (e engine) save(dir string) snapshot.ID {
	id, err := e.store().Save(e.b.Context(), dir, nil)
	require.NoError(e.b, err)
	return id
}

func (e engine) snapshot(sb sandbox.Sandbox, dir string) {
	_, err := sb.Snapshot(e.b.Context(), sandbox.SnapshotOptions{Dir: dir})
	require.NoError(e.b, err)
}

// BenchmarkFirstSnapshot takes the tree, as a guest has written it, into an empty store.
func BenchmarkFirstSnapshot(b *testing.B) {
	b.Run("mount", func(b *testing.B) { firstSnapshot(b, sandbox.Mount{Path: "/go"}) })
	b.Run("root", func(b *testing.B) { firstSnapshot(b) })
}

func firstSnapshot(b *testing.B, mounts ...sandbox.Mount) {
	dir := goTree(b)
	onEachEngine(b, func(b *testing.B, e engine) {
		round, manager := 0, e.manager
		e.spec.Mounts = mounts
		compareFresh(b, func() func() {
			var err error
			round++
			e.manager, err = manager.In(fmt.Sprint("round", round))
			require.NoError(b, err)
			sb := e.create()
			b.Cleanup(func() { sb.Close() })
			require.NoError(b, sb.Files().CopyIn(b.Context(), dir, "/go"))
			runOnHost(b, "sync")
			return func() { e.snapshot(sb, "/go") }
		}, func() func() { return newRestic(b, dir) })
	})
}

// BenchmarkSecondSnapshot changes one file of the mounted tree.
func BenchmarkSecondSnapshot(b *testing.B) {
	dir := goTree(b)
	onEachEngine(b, func(b *testing.B, e engine) {
		e.spec.Mounts = []sandbox.Mount{{Snapshot: e.save(dir), Path: "/go"}}
		sb, backUp := e.create(), newRestic(b, dir)
		const changed = "/src/net/http/server.go"
		compareFresh(b, func() func() {
			require.NoError(b, sb.Files().WriteFile(b.Context(), "/go"+changed, fmt.Append(nil, time.Now()), 0))
			return func() { e.snapshot(sb, "/go") }
		}, func() func() {
			require.NoError(b, os.WriteFile(dir+changed, fmt.Append(nil, time.Now()), 0o644))
			return backUp
		})
	})
}

func manyFiles(b *testing.B, count int) string {
	dir := testenv.TempDir(b)
	for i := range count {
		path := filepath.Join(dir, fmt.Sprint(i/10_000), fmt.Sprint(i/100%100), fmt.Sprint(i%100))
		require.NoError(b, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(b, os.WriteFile(path, nil, 0o644))
	}
	return dir
}

// BenchmarkCachedMount has 200,000 files on our side, and 2,000 on the other.
func BenchmarkCachedMount(b *testing.B) {
	large, small := manyFiles(b, 200_000), manyFiles(b, 2_000)
	onEachEngine(b, func(b *testing.B, e engine) {
		mounting := func(id snapshot.ID) func() func() {
			var sb sandbox.Sandbox
			return func() func() {
				if sb != nil {
					require.NoError(b, sb.Close())
				}
				sb = e.create()
				return func() {
					require.NoError(b, sb.Mount(b.Context(), sandbox.Mount{Snapshot: id, Path: "/project"}))
					_, err := sb.Files().ReadFile(b.Context(), "/project/0/0/0")
					require.NoError(b, err)
				}
			}
		}
		compareFresh(b, mounting(e.save(large)), mounting(e.save(small)))
	})
}

// BenchmarkSnapshotMemory compares this process's peak live heap while it stores a file of 2 GiB with that for 128 MiB.
func BenchmarkSnapshotMemory(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		sb := e.create()
		peak := func(mebibytes int) (most float64) {
			e.exec(sb, sandbox.Cmd{Args: []string{"dd", "if=/dev/urandom", "of=/tmp/file", "bs=1M", fmt.Sprint("count=", mebibytes)}})
			debug.FreeOSMemory()
			done := make(chan error)
			go func() {
				_, err := sb.Snapshot(b.Context(), sandbox.SnapshotOptions{})
				done <- err
			}()
			live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
			for {
				select {
				case err := <-done:
					require.NoError(b, err)
					return most
				case <-time.After(10 * time.Millisecond):
					metrics.Read(live)
					most = max(most, float64(live[0].Value.Uint64())/(1<<20))
				}
			}
		}
		for b.Loop() {
			small, large := peak(128), peak(2048)
			b.ReportMetric(large, "peak-MiB")
			b.ReportMetric(large/small, "large/small")
		}
	})
}
