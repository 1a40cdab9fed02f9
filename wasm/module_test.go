package wasm_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/wasm"
)

func block(text string) string { return string(binary.AppendUvarint(nil, uint64(len(text)))) + text }

// command assembles a module. Function 0 is _start, and function 1 takes an i32.
func command(tableAndMemory, start, helper string) []byte {
	return []byte("\x00asm\x01\x00\x00\x00" +
		"\x01" + block("\x02"+"\x60\x00\x00"+"\x60\x01\x7f\x00") +
		"\x03" + block("\x02\x00\x01") +
		tableAndMemory +
		"\x07" + block("\x01"+block("_start")+"\x00\x00") +
		"\x0a" + block("\x02"+block("\x00"+start+"\x0b")+block("\x00"+helper+"\x0b")))
}

func manager(t *testing.T, cfg sandbox.Config) *sandbox.Manager {
	cfg.Providers, cfg.StateDir = []provider.Provider{wasm.New(wasm.Options{})}, t.TempDir()
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m
}

func save(t *testing.T, module []byte) string {
	path := filepath.Join(t.TempDir(), "m.wasm")
	require.NoError(t, os.WriteFile(path, module, 0o644))
	return path
}

func run(t *testing.T, module []byte, timeout time.Duration) sandbox.Result {
	sb, err := manager(t, sandbox.Config{}).Create(t.Context(), sandbox.Spec{
		Image: save(t, module), Limits: sandbox.Limits{Memory: 16 << 20},
	})
	require.NoError(t, err)
	result, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"m"}, Timeout: timeout})
	require.NoError(t, err)
	return result
}

func TestRecursionWithoutALoopIsInterrupted(t *testing.T) {
	const callWithOneLess = "\x20\x00\x41\x01\x6b\x10\x01"
	// f(n) = if n { f(n-1); f(n-1) }, from 63.
	module := command("", "\x41\x3f\x10\x01", "\x20\x00\x04\x40"+callWithOneLess+callWithOneLess+"\x0b")
	assert.True(t, run(t, module, 50*time.Millisecond).TimedOut)
}

func TestBulkCopiesWithoutALoopAreInterrupted(t *testing.T) {
	const copy8MiB = "\x41\x00\x41\x01\x41\x80\x80\x80\x04\xfc\x0a\x00\x00"
	module := command("\x05"+block("\x01\x00\x81\x01"), strings.Repeat(copy8MiB, 5000)+"\x00", "")
	result := run(t, module, 10*time.Millisecond)
	assert.True(t, result.TimedOut)
	assert.Empty(t, result.Stderr)
}

func TestATableCannotGrowPastItsBound(t *testing.T) {
	// Trap unless growing by 2^27 entries is refused.
	module := command("\x04"+block("\x01\x70\x00\x00"),
		"\xd0\x70\x41\x80\x80\x80\xc0\x00\xfc\x0f\x00\x41\x7f\x47\x04\x40\x00\x0b", "")
	assert.Zero(t, run(t, module, 0).Exit)
}

func TestInitialMemoryCountsTowardsTheLimit(t *testing.T) {
	assert.True(t, run(t, command("\x05"+block("\x01\x00\x80\x08"), "", ""), 0).OutOfMemory) // 1024 pages
}

func TestATrapIsAnAbort(t *testing.T) {
	for want, start := range map[string]string{"unreachable": "\x00", "stack overflow": "\x10\x00"} {
		result := run(t, command("", start, ""), 0)
		assert.Equal(t, "SIGABRT", result.Signal.String())
		assert.Contains(t, string(result.Stderr), want)
	}
}

func TestABadModuleNamesItsFault(t *testing.T) {
	m := manager(t, sandbox.Config{})
	const header = "\x00asm\x01\x00\x00\x00"
	for want, module := range map[string]string{
		"not a WebAssembly module": "#!/bin/sh",
		"WASI preview 1":           "\x00asm\x0d\x00\x01\x00",
		"no _start":                header,
		"malformed":                header + "\x01" + block("\xff\xff\xff\xff\x0f"),
		"cut short":                header + "\x09" + block("\x01\x01\x00\xff\xff\xff\xff\x0f"),
		"entries":                  header + "\x04" + block("\x01\x70\x00\x80\x80\x80\x20"),
		"locals":                   header + "\x0a" + block("\x01"+block("\x01\xff\xff\xff\xff\x0f\x7f\x0b")),
	} {
		_, err := m.Create(t.Context(), sandbox.Spec{Image: save(t, []byte(module))})
		assert.ErrorIs(t, err, sandbox.ErrBadImage)
		assert.ErrorContains(t, err, want)
	}
}

func TestAnUnknownImportIsRefused(t *testing.T) {
	imports := "\x02" + block("\x01"+block("sandbox_egress")+block("listen")+"\x00\x00")
	module := strings.NewReplacer("\x03"+block("\x02\x00\x01"), imports+"\x03"+block("\x02\x00\x01"), "_start\x00\x00",
		"_start\x00\x01").Replace(string(command("", "", "")))
	_, err := manager(t, sandbox.Config{}).Create(t.Context(), sandbox.Spec{Image: save(t, []byte(module))})
	assert.ErrorIs(t, err, sandbox.ErrBadImage)
	assert.ErrorContains(t, err, "no such function")
}

func TestAnImageIsBounded(t *testing.T) {
	const header = "\x00asm\x01\x00\x00\x00"
	huge, crowded := save(t, nil), t.TempDir()
	require.NoError(t, os.Truncate(huge, 256<<20+1))
	for i := range 257 {
		require.NoError(t, os.WriteFile(filepath.Join(crowded, fmt.Sprint(i, ".wasm")), nil, 0o644))
	}
	m := manager(t, sandbox.Config{})
	for want, image := range map[string]string{
		"256 MiB":          huge,
		"the most is 256":  "wasm:" + crowded,
		"4 are allowed":    save(t, []byte(header+"\x04"+block("\x05"+strings.Repeat("\x70\x00\x00", 5)))),
		"1000 are allowed": save(t, []byte(header+"\x01"+block("\x01\x60"+block(strings.Repeat("\x7f", 1001))+"\x00"))),
		"1048576 are":      save(t, []byte(header+"\x03"+block(block(strings.Repeat("\x00", 1<<20+1))))),
	} {
		_, err := m.Create(t.Context(), sandbox.Spec{Image: image})
		assert.ErrorIs(t, err, sandbox.ErrBadImage)
		assert.ErrorIs(t, err, sandbox.ErrLimit)
		assert.ErrorContains(t, err, want)
	}
}

func TestAModuleThatIsRunByItsPathCountsAsMemory(t *testing.T) {
	sb, err := manager(t, sandbox.Config{}).Create(t.Context(), sandbox.Spec{
		Image: save(t, command("", "", "")), Limits: sandbox.Limits{Memory: 16 << 20},
	})
	require.NoError(t, err)
	runPadded := func(size int) error {
		module := append(command("", "", ""), "\x00"+block(strings.Repeat("\x00", size))...)
		require.NoError(t, sb.Files().WriteFile(t.Context(), "padded.wasm", module, 0))
		_, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"./padded.wasm"}})
		return err
	}
	assert.ErrorIs(t, runPadded(16<<20), sandbox.ErrLimit)
	for range 3 {
		assert.NoError(t, runPadded(9<<20), "it is given back, whether or not it was compiled")
	}
}

func TestAModuleInTheSandboxRunsByItsPath(t *testing.T) {
	sb, err := manager(t, sandbox.Config{}).Create(t.Context(), sandbox.Spec{Image: save(t, command("", "\x00", ""))})
	require.NoError(t, err)
	for want, module := range map[int][]byte{0: command("", "", ""), 126: command("", "\xff", "")} {
		require.NoError(t, sb.Files().WriteFile(t.Context(), "made.wasm", module, 0))
		result, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"./made.wasm"}})
		require.NoError(t, err)
		assert.Equal(t, want, result.ExitCode, "%s", result.Stderr)
	}
}

func TestCompiledCodeIsKeptOnDisk(t *testing.T) {
	cache := t.TempDir()
	var steps []sandbox.Progress
	m := manager(t, sandbox.Config{CacheDir: cache, Progress: func(p sandbox.Progress) { steps = append(steps, p) }})
	_, err := m.Create(t.Context(), sandbox.Spec{Image: save(t, command("", "", ""))})
	require.NoError(t, err)
	compiled, err := filepath.Glob(filepath.Join(cache, "wasm", "*", "*"))
	require.NoError(t, err)
	assert.Len(t, compiled, 1)
	require.Len(t, steps, 2)
	assert.Equal(t, steps[1].Total, steps[1].Done)
}

func TestEsbuildCompilesTypeScript(t *testing.T) {
	m := manager(t, sandbox.Config{CacheDir: testenv.CacheDir(t)})
	sb, err := m.Create(t.Context(), sandbox.Spec{Image: testenv.Image(t, "esbuild.wasm"), Dir: "/src"})
	require.NoError(t, err)
	files := sb.Files()
	require.NoError(t,
		files.WriteFile(t.Context(), "lib.ts", []byte("export const times = (a: number, b: number): number => a * b"), 0))
	require.NoError(t, files.WriteFile(t.Context(), "main.ts",
		[]byte("import {times} from './lib'; console.log(times(6, 7) as number)"), 0))

	result, err := sb.Exec(t.Context(),
		sandbox.Cmd{Args: strings.Fields("esbuild main.ts --bundle --minify --outfile=out/main.js")})
	require.NoError(t, err)
	require.Zero(t, result.ExitCode, "%s", result.Stderr)
	bundle, err := files.ReadFile(t.Context(), "out/main.js")
	require.NoError(t, err)
	assert.Regexp(t, `=\(\w,\w\)=>\w\*\w;console.log\(\w\(6,7\)\)`, string(bundle))
}

func TestAModuleThatIsRewrittenInPlaceIsReadAgain(t *testing.T) {
	const nothing, trap = "\x01", "\x00"
	m, path := manager(t, sandbox.Config{}), save(t, command("", nothing, ""))
	info, err := os.Stat(path)
	require.NoError(t, err)
	succeeds := func() bool {
		sb, err := m.Create(t.Context(), sandbox.Spec{Image: path})
		require.NoError(t, err)
		result, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"m"}})
		require.NoError(t, err)
		return result.ExitCode == 0
	}
	time.Sleep(50 * time.Millisecond) // until its stamp can be trusted
	assert.True(t, succeeds())
	assert.True(t, succeeds())
	require.NoError(t, os.WriteFile(path, command("", trap, ""), 0o644))
	require.NoError(t, os.Chtimes(path, info.ModTime(), info.ModTime()))
	assert.False(t, succeeds())
}
