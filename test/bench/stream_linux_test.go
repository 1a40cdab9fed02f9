package bench

import (
	"fmt"
	"io"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
)

type counter int

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

func (e engine) printing(size int) benchSide {
	sb := e.create()
	return always(func() {
		var printed counter
		e.exec(sb, sandbox.Cmd{Args: work("print", size), Stdout: &printed})
		require.EqualValues(e.b, size, printed)
	})
}

func (e engine) writing(sb sandbox.Sandbox, size int) func() {
	return func() {
		require.NoError(e.b, sb.Files().Write(e.b.Context(), "/file", io.LimitReader(zeros{}, int64(size)), 0))
	}
}

func (e engine) reading(size int) benchSide {
	sb := e.create()
	e.writing(sb, size)()
	return always(func() {
		file, err := sb.Files().Open(e.b.Context(), "/file")
		require.NoError(e.b, err)
		defer file.Close()
		copyExactly(e.b, io.Discard, file, size)
	})
}

func (e engine) copyingIn(dir string) benchSide {
	return func() (_, _ func()) {
		sb := e.create()
		return func() { require.NoError(e.b, sb.Files().CopyIn(e.b.Context(), dir, "/copy")) }, func() { e.close(sb) }
	}
}

// rawWorker is the program in testdata, running in a bare runtime with a socket for its input and output.
type rawWorker struct {
	b      *testing.B
	stream io.ReadWriter
}

func (e engine) rawWorker() rawWorker {
	e.spec.Image = "dir:" + newRootfs(e.b)
	runtime := e.bareRuntime("work")
	runtime.edit(func(spec *specs.Spec) { spec.Root.Readonly = false })
	_, stream, remove := runtime.detach("run")
	e.b.Cleanup(remove)
	return rawWorker{e.b, stream}
}

// ask returns a function that sends the worker an order and input bytes, and then reads output bytes.
func (r rawWorker) ask(input, output int, order ...any) func() {
	return func() {
		fmt.Fprintln(r.stream, order...)
		copyExactly(r.b, r.stream, zeros{}, input)
		copyExactly(r.b, io.Discard, r.stream, output)
	}
}

func BenchmarkStream(b *testing.B) {
	size, target := sized(256, 1)*mebibyte, comparedWith("a raw socket pair").atMost(1/0.6)
	b.Run("output", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			target.compare(b, e.printing(size), always(e.rawWorker().ask(0, size, "print", size)))
		})
	})
	b.Run("write", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			target.compare(b, always(e.writing(e.create(), size)), always(e.rawWorker().ask(size, 1, "write", size)))
		})
	})
	b.Run("read", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			worker := e.rawWorker()
			worker.ask(size, 1, "write", size)()
			// For a file the raw socket is the floor too.
			pick(e, target.atMost(1.15), target).compare(b, e.reading(size), always(worker.ask(0, size, "read", size)))
		})
	})
}
