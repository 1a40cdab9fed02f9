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

func (e engine) printing(size int) side {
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

func (e engine) copyingIn(dir string) side {
	return func() (_, _ func()) {
		sb := e.create()
		return func() { require.NoError(e.b, sb.Files().CopyIn(e.b.Context(), dir, "/copy")) }, func() { e.close(sb) }
	}
}

// A raw worker runs in the bare engine, with a socket for its input and output.
type raw struct {
	b      *testing.B
	stream io.ReadWriter
}

func (e engine) raw() raw {
	e.spec.Image = "dir:" + newRootfs(e.b)
	runtime := e.bare("work")
	runtime.edit(func(spec *specs.Spec) { spec.Root.Readonly = false })
	_, stream, remove := runtime.detach("run")
	e.b.Cleanup(remove)
	return raw{e.b, stream}
}

// ask gives the worker an order and so much input, and reads so much output.
func (r raw) ask(input, output int, order ...any) func() {
	return func() {
		fmt.Fprintln(r.stream, order...)
		pour(r.b, r.stream, zeros{}, input)
		pour(r.b, io.Discard, r.stream, output)
	}
}

func BenchmarkStream(b *testing.B) {
	size, target := sized(256, 1)*mebibyte, beside("a raw socket pair").atMost(1/0.6)
	b.Run("output", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			target.compare(b, e.printing(size), always(e.raw().ask(0, size, "print", size)))
		})
	})
	b.Run("write", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			target.compare(b, always(e.writing(e.create(), size)), always(e.raw().ask(size, 1, "write", size)))
		})
	})
	b.Run("read", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			sb := e.create()
			e.writing(sb, size)()
			worker := e.raw()
			worker.ask(size, 1, "write", size)()
			target.compare(b, always(func() {
				file, err := sb.Files().Open(b.Context(), "/file")
				require.NoError(b, err)
				defer file.Close()
				pour(b, io.Discard, file, size)
			}), always(worker.ask(0, size, "read", size)))
		})
	})
}
