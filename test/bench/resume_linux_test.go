package bench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"gocloud.dev/blob/memblob"
	"golang.org/x/time/rate"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/snapshot/cloud"
)

// A holder is a sandbox in which a worker holds random bytes, and takes further orders.
type holder struct {
	engine
	sandbox.Sandbox
	worker sandbox.ProcessID
	// said counts the worker's answers.
	said int64
}

func (e engine) startHolder(size int) holder {
	e.spec.Limits.Memory = max(sandbox.DefaultLimits().Memory, int64(size)+512*mebibyte)
	h := holder{engine: e, Sandbox: e.create()}
	worker, err := h.Start(e.b.Context(), sandbox.Cmd{Args: []string{"work"}, OpenStdin: true})
	require.NoError(e.b, err)
	h.worker = worker.ID()
	worker.Detach()
	h.order("hold", size)
	return h
}

// order waits for the worker's answer to an order, which is one byte.
func (h *holder) order(what string, size int) {
	answers, output := io.Pipe()
	defer answers.Close()
	worker, err := h.Attach(h.b.Context(), h.worker, sandbox.AttachOptions{Stdout: output, Offset: h.said})
	require.NoError(h.b, err)
	defer worker.Detach()
	require.NoError(h.b, worker.Input(h.b.Context(), fmt.Appendln(nil, what, size)))
	copyExactly(h.b, io.Discard, answers, 1)
	h.said++
}

// in returns the same worker in a sandbox that has resumed it.
func (h holder) in(sb sandbox.Sandbox) *holder {
	h.Sandbox = sb
	return &h
}

// frozen closes the sandbox, and returns a holder whose engine starts from its memory.
func (h holder) frozen() holder {
	h.spec.From = h.snapshot(h.Sandbox, sandbox.SnapshotOptions{Memory: true})
	h.close(h.Sandbox)
	return h
}

// resuming starts from memory with size random bytes, up to the worker's first answer.
func (e engine) resuming(size int) benchSide {
	h := e.startHolder(size).frozen()
	var sb sandbox.Sandbox
	return func() (_, _ func()) {
		return func() {
			sb = h.create()
			h.in(sb).order("print", 1)
		}, func() { h.close(sb) }
	}
}

// holding starts a bare worker that holds size random bytes.
func (r bareRuntime) holding(size int) (id string, remove func()) {
	id, stream, remove := r.detach("run")
	rawWorker{r.b, stream}.ask(0, 1, "hold", size)()
	return id, remove
}

// restoring has the bare engine restore count workers, each up to its first answer.
func (e engine) restoring(size, count int) benchSide {
	runtime, image := e.bareRuntime("work"), testenv.TempDir(e.b)
	id, remove := runtime.holding(size)
	runtime.run("checkpoint", "--image-path", image, id)
	remove()
	return func() (_, _ func()) {
		var removals []func()
		return func() {
				for range count {
					_, stream, remove := runtime.detach("restore", "--image-path", image)
					removals = append(removals, remove)
					rawWorker{e.b, stream}.ask(0, 1, "print", 1)()
				}
			}, func() {
				for _, remove := range removals {
					remove()
				}
			}
	}
}

// BenchmarkResume has the snapshot in the page cache.
func BenchmarkResume(b *testing.B) {
	b.Run("256-MiB", func(b *testing.B) {
		e, size := onRuntime(b, "runsc"), sized(256, 1)*mebibyte
		comparedWith("runsc restore").atMost(1.25).compare(b, e.resuming(size), e.restoring(size, 1))
	})
	b.Run("1-GiB", func(b *testing.B) {
		e := onRuntime(b, "runsc")
		comparedWith("ours with 64 MiB").atMost(2).compare(b, e.resuming(sized(1024, 2)*mebibyte),
			e.resuming(sized(64, 1)*mebibyte))
	})
}

// forking forks a holder, with its snapshot, and has each fork answer.
func (e engine) forking(size, count int) benchSide {
	h := e.startHolder(size)
	return func() (_, _ func()) {
		var forks []sandbox.Sandbox
		return func() {
				var err error
				forks, err = h.Fork(e.b.Context(), count, sandbox.ForkOptions{Memory: true})
				require.NoError(e.b, err)
				for _, fork := range forks {
					h.in(fork).order("print", 1)
				}
			}, func() {
				for _, fork := range forks {
					e.close(fork)
				}
			}
	}
}

func BenchmarkFork(b *testing.B) {
	e, size, count := onRuntime(b, "runsc"), sized(256, 1)*mebibyte, sized(8, 2)
	comparedWith("8 of runsc restore").atMost(1).compare(b, e.forking(size, count), e.restoring(size, count))
}

func (e engine) named() engine {
	e.spec.Name, e.spec.Persistence = "paused", sandbox.Memory
	return e
}

func (h holder) pause() { require.NoError(h.b, h.Pause(h.b.Context())) }

// removeName deletes the name of [engine.named], and frees its space.
func (e engine) removeName() {
	require.NoError(e.b, e.manager.Remove(e.b.Context(), e.named().spec.Name))
	_, err := e.store().Collect(e.b.Context())
	require.NoError(e.b, err)
}

// pausing is the first pause of a holder, so nothing is stored yet.
func (e engine) pausing(size int) benchSide {
	return func() (_, _ func()) { return e.named().startHolder(size).pause, e.removeName }
}

// checkpointing has the bare engine write an image to the disk. If isDurable, it then syncs the files.
func (e engine) checkpointing(size int, isDurable bool) benchSide {
	runtime := e.bareRuntime("work")
	return func() (_, _ func()) {
		image := testenv.TempDir(e.b)
		id, remove := runtime.holding(size)
		return func() {
				runtime.run("checkpoint", "--image-path", image, id)
				if isDurable {
					runOnHost(e.b, "sync", filepath.Join(image, "pages.img"))
				}
			}, func() {
				remove()
				require.NoError(e.b, os.RemoveAll(image))
			}
	}
}

// storedBytes returns the size of the packs of the manager's snapshots, in MiB.
func (e engine) storedBytes() (total float64) {
	packs, err := filepath.Glob(filepath.Join(e.stateDir, "namespaces/*/packs/*.pack"))
	require.NoError(e.b, err)
	for _, pack := range packs {
		info, err := os.Stat(pack)
		require.NoError(e.b, err)
		total += float64(info.Size()) / mebibyte
	}
	return total
}

// comparePauses sets what a pause stores, after the worker has obeyed order for a hundredth of its pages, against the
// pause before that.
func (e engine) comparePauses(g comparison, size int, order string) {
	e = e.withConfig(sandbox.Config{CollectInterval: -1}) // a collection would hide what was added
	var first float64
	later := func() float64 {
		defer e.removeName()
		h := e.named().startHolder(size)
		h.pause()
		first = e.storedBytes()
		sb, err := e.manager.Resume(e.b.Context(), h.spec.Name, sandbox.Spec{})
		require.NoError(e.b, err)
		h.in(sb).order(order, size/100)
		h.in(sb).pause()
		return e.storedBytes() - first
	}
	g.measure(e.b, "MiB", later, func() float64 { return first })
}

func BenchmarkPause(b *testing.B) {
	size := sized(256, 1) * mebibyte
	b.Run("time", func(b *testing.B) {
		e := onRuntime(b, "runsc")
		comparedWith("runsc checkpoint").atMost(2).compare(b, e.pausing(size), e.checkpointing(size, false))
	})
	b.Run("floor", func(b *testing.B) {
		e := onRuntime(b, "runsc")
		comparedWith("runsc checkpoint, and a sync").compare(b, e.pausing(size), e.checkpointing(size, true))
	})
	for _, order := range []string{"change", "scatter"} {
		b.Run("stored-after-"+order, func(b *testing.B) {
			onRuntime(b, "runsc").comparePauses(comparedWith("the first pause").atMost(0.05), size, order)
		})
	}
}

// A slowRemote gives each download a share of one line of 200 MB/s.
type slowRemote struct {
	snapshot.Remote
	line *rate.Limiter
}

func (r slowRemote) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	body, err := r.Remote.Get(ctx, name)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	var data bytes.Buffer
	for {
		n, err := io.CopyN(&data, body, int64(r.line.Burst()))
		if waitErr := r.line.WaitN(ctx, int(n)); waitErr != nil || err != nil && !errors.Is(err, io.EOF) {
			return nil, cmp.Or(waitErr, err)
		}
		if err != nil {
			return io.NopCloser(&data), nil
		}
	}
}

// BenchmarkResumeElsewhere sets a name's resume on a machine that has nothing of it against a pull of its save.
func BenchmarkResumeElsewhere(b *testing.B) {
	key, err := snapshot.NewKey()
	require.NoError(b, err)
	remote := slowRemote{cloud.Remote(memblob.OpenBucket(nil)), rate.NewLimiter(200e6, mebibyte)}
	e := onRuntime(b, "runsc").named()
	newMachine := func() engine {
		return e.withConfig(sandbox.Config{
			ShareNames: true, RemoteStore: func(string) snapshot.Remote { return remote },
			Snapshots: snapshot.Options{Key: key},
		})
	}
	h := newMachine().startHolder(sized(1024, 1) * mebibyte)
	h.pause()
	resuming := func() (_, _ func()) {
		machine := newMachine()
		var resumed *holder
		return func() {
				sb, err := machine.manager.Resume(b.Context(), e.spec.Name, sandbox.Spec{})
				require.NoError(b, err)
				resumed = h.in(sb)
				resumed.order("print", 1)
			}, func() {
				h.said = resumed.said
				resumed.pause()
				machine.free()
			}
	}
	pulling := func() (_, _ func()) {
		machine := newMachine()
		covers, err := remote.List(b.Context(), "snapshots/")
		require.NoError(b, err)
		require.Len(b, covers, 1)
		id := snapshot.ID(path.Base(covers[0]))
		return func() { require.NoError(b, machine.store().Pull(b.Context(), id, remote)) }, machine.free
	}
	comparedWith("a pull of it all").compare(b, resuming, pulling)
}

// free closes the manager, and deletes its state.
func (e engine) free() {
	require.NoError(e.b, e.manager.Close())
	require.NoError(e.b, os.RemoveAll(e.stateDir))
}
