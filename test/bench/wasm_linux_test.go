package bench

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/imports/wasi_snapshot_preview1"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/wasm"
)

// onWasm returns the wasm engine, with one module as its image.
func onWasm(b *testing.B, module string) engine {
	e := newEngine(b, "", wasm.New(wasm.Options{}))
	e.spec.Image = module
	return e
}

// workModule returns the path of the program in testdata, built for WASI.
func workModule(b *testing.B) string {
	path := filepath.Join(b.TempDir(), "work.wasm")
	require.NoError(b, gobuild.Build(b.Context(), workPackage, path, true))
	return path
}

// sumModule returns the path of a module with the tightest loop that does anything, as a C compiler would write it.
// It adds up the numbers from turns down to 1. Go's compiler puts more around a loop, which would hide a check's cost.
func sumModule(b *testing.B, turns int) string {
	block := func(text string) string { return string(binary.AppendUvarint(nil, uint64(len(text)))) + text }
	count := string(binary.AppendUvarint(nil, uint64(turns)|1<<35)[:5]) + "\x00" // padded, so that it has no sign
	body := "\x01\x02\x7e" +                                                     // two locals of 64 bits: n and sum
		"\x42" + count + "\x21\x00" + // n = turns
		"\x03\x40" + // loop
		"\x20\x01\x20\x00\x7c\x21\x01" + // sum += n
		"\x20\x00\x42\x01\x7d\x22\x00" + // n--
		"\x42\x00\x52\x0d\x00\x0b" + // again, unless n is 0
		"\x20\x01\x50\x04\x40\x00\x0b\x0b" // trap if sum is 0, so that it is needed
	module := "\x00asm\x01\x00\x00\x00" +
		"\x01" + block("\x01\x60\x00\x00") +
		"\x03" + block("\x01\x00") +
		"\x07" + block("\x01"+block("_start")+"\x00\x00") +
		"\x0a" + block("\x01"+block(body))
	path := filepath.Join(b.TempDir(), "sum.wasm")
	require.NoError(b, os.WriteFile(path, []byte(module), 0o644))
	return path
}

// bareWazero compiles the engine's image in wazero, with no limits and no cancellation. The result runs it.
func (e engine) bareWazero() func(args ...string) benchSide {
	b, ctx := e.b, e.b.Context()
	program, err := os.ReadFile(e.spec.Image)
	require.NoError(b, err)
	runtime := wazero.NewRuntime(ctx)
	b.Cleanup(func() { runtime.Close(ctx) })
	wasi_snapshot_preview1.MustInstantiate(ctx, runtime)
	compiled, err := runtime.CompileModule(ctx, program)
	require.NoError(b, err)
	return func(args ...string) benchSide {
		return always(func() {
			config := wazero.NewModuleConfig().WithArgs(args...).WithSysNanotime().WithSysWalltime()
			module, err := runtime.InstantiateModule(ctx, compiled, config)
			require.NoError(b, err)
			require.NoError(b, module.Close(ctx))
		})
	}
}

// running runs a command in one sandbox, again and again.
func (e engine) running(args ...string) benchSide {
	sb := e.create()
	return always(func() { e.exec(sb, sandbox.Cmd{Args: args}) })
}

// BenchmarkWasmLoop shows what it costs that a command can be cancelled, and that its stack is limited.
func BenchmarkWasmLoop(b *testing.B) {
	compare := func(b *testing.B, module string, args ...string) {
		e := onWasm(b, module)
		comparedWith("wazero").atMost(1.5).compare(b, e.running(args...), e.bareWazero()(args...))
	}
	b.Run("sum", func(b *testing.B) { compare(b, sumModule(b, sized(200_000_000, 1000)), "sum") })
	b.Run("xorshift", func(b *testing.B) { compare(b, workModule(b), work("spin", sized(40_000_000, 1000))...) })
	b.Run("sort", func(b *testing.B) { compare(b, workModule(b), work("sort", sized(200_000, 1000))...) })
}
