package bench

import (
	"fmt"
	"io"
	"strings"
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

// BenchmarkStream has, on the other side, a program in the bare engine whose input and output are a socket.
func BenchmarkStream(b *testing.B) {
	size, target := sized(256, 1)*mebibyte, beside("a raw socket pair").atMost(1/0.6)
	raw := func(e engine) (ask func(what string), stream io.ReadWriter) {
		e.spec.Image = "dir:" + newRootfs(e.b)
		runtime := e.bare("work")
		runtime.edit(func(spec *specs.Spec) { spec.Root.Readonly = false })
		_, stream, remove := runtime.detach("run")
		e.b.Cleanup(remove)
		return func(what string) { fmt.Fprintln(stream, strings.Join(work(what, size)[1:], " ")) }, stream
	}
	rawWrite := func(b *testing.B, ask func(string), stream io.ReadWriter) {
		ask("write")
		pour(b, stream, zeros{}, size)
		pour(b, io.Discard, stream, 1)
	}
	b.Run("output", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			ask, stream := raw(e)
			target.compare(b, e.printing(size), always(func() {
				ask("print")
				pour(b, io.Discard, stream, size)
			}))
		})
	})
	b.Run("write", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			ask, stream := raw(e)
			target.compare(b, always(e.writing(e.create(), size)), always(func() { rawWrite(b, ask, stream) }))
		})
	})
	b.Run("read", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			sb := e.create()
			e.writing(sb, size)()
			ask, stream := raw(e)
			rawWrite(b, ask, stream)
			target.compare(b, always(func() {
				file, err := sb.Files().Open(b.Context(), "/file")
				require.NoError(b, err)
				defer file.Close()
				pour(b, io.Discard, file, size)
			}), always(func() {
				ask("read")
				pour(b, io.Discard, stream, size)
			}))
		})
	})
}
