package wasm_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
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

const (
	mebibyte = 1 << 20
	forever  = "\x03\x40\x0c\x00\x0b"
)

func number(n int) string { return string(binary.AppendUvarint(nil, uint64(n))) }

// constant is an i32.const. It is padded, so that its top bit is not taken for a sign.
func constant(n int) string {
	return string([]byte{0x41, byte(n) | 0x80, byte(n>>7) | 0x80, byte(n>>14) | 0x80, byte(n >> 21)})
}

// withSections is like command, with more sections after the exports, and with locals for the helper.
func withSections(beforeExports, afterExports, start, locals, helper string) []byte {
	return []byte("\x00asm\x01\x00\x00\x00" +
		"\x01" + block("\x02"+"\x60\x00\x00"+"\x60\x01\x7f\x00") +
		"\x03" + block("\x02\x00\x01") +
		beforeExports +
		"\x07" + block("\x01"+block("_start")+"\x00\x00") +
		afterExports +
		"\x0a" + block("\x02"+block("\x00"+start+"\x0b")+block(locals+helper+"\x0b")))
}

// costly returns a module of 27 KiB that takes wazero a minute and a gigabyte: many locals live across many branches.
func costly() []byte {
	const n = 3000
	var helper strings.Builder
	helper.WriteString(strings.Repeat("\x20\x00\x04\x40\x0b", n))
	for i := range n {
		helper.WriteString("\x20" + number(i) + "\x1a")
	}
	return withSections("", "", "", "\x01"+number(n)+"\x7f", helper.String())
}

// recursing returns a module that recurses to a depth, runs atBottom there, and returns.
func recursing(depth int, atBottom string) []byte {
	const callWithOneLess = "\x20\x00\x41\x01\x6b\x10\x01"
	return command("", constant(depth)+"\x10\x01", "\x20\x00\x04\x40"+callWithOneLess+"\x05"+atBottom+"\x0b")
}

func limitedTo(t *testing.T, memory int64, module []byte) sandbox.Sandbox {
	spec := sandbox.Spec{Image: save(t, module), Limits: sandbox.Limits{Memory: memory}}
	sb, err := manager(t, sandbox.Config{}).Create(t.Context(), spec)
	require.NoError(t, err)
	return sb
}

func execute(t *testing.T, sb sandbox.Sandbox, name string, timeout time.Duration) sandbox.Result {
	result, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{name}, Timeout: timeout})
	require.NoError(t, err)
	return result
}

func memoryOf(t *testing.T, sb sandbox.Sandbox) int64 {
	usage, err := sb.Usage(t.Context())
	require.NoError(t, err)
	return usage.Memory
}

// allocatedBy returns all that this process allocates while work runs, whether or not that is collected.
func allocatedBy(work func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestRecursionStaysWithinTheMemoryLimit(t *testing.T) {
	// The helper keeps 2,000 vectors across its call.
	const loadVector, storeVector = "\x41\x00\x20\x00\xfd\x00\x00\x00", "\xfd\x0b\x00\x00"
	hugeFrame := strings.Repeat(loadVector, 2000) + "\x20\x00\x10\x01" + strings.Repeat(storeVector, 2000)
	table, elements := "\x04"+block("\x01\x70\x00\x01"), "\x09"+block("\x01\x00\x41\x00\x0b\x01\x00")
	for name, module := range map[string][]byte{
		"direct":         command("", "\x10\x00", ""),
		"indirect":       withSections(table, elements, "\x41\x00\x11\x00\x00", "\x00", ""),
		"start function": withSections("", "\x08"+block("\x00"), "\x10\x00", "\x00", ""),
		"huge frames":    command("\x05"+block("\x01\x00\x01"), "\x41\x00\x10\x01", hugeFrame),
	} {
		t.Run(name, func(t *testing.T) {
			sb := limitedTo(t, 16*mebibyte, module)
			var result sandbox.Result
			allocated := allocatedBy(func() { result = execute(t, sb, "m", 0) })
			assert.Equal(t, "SIGABRT", result.Signal.String())
			assert.Contains(t, string(result.Stderr), "stack overflow")
			// The last copy of the stack is allocated whole, and only half of it is touched.
			assert.Less(t, allocated, uint64(24*mebibyte))
			assert.Zero(t, memoryOf(t, sb))
		})
	}
}

func TestDeepRecursionThatFitsSucceeds(t *testing.T) {
	assert.Zero(t, execute(t, limitedTo(t, 256*mebibyte, recursing(300_000, "")), "m", 0).Exit)
}

func TestCommandsShareTheLimitForTheirStacks(t *testing.T) {
	const limit, depth = 16 * mebibyte, 60_000
	sb := limitedTo(t, limit, recursing(depth, forever))
	require.NoError(t, sb.Files().WriteFile(t.Context(), "returns.wasm", recursing(depth, ""), 0))
	require.Zero(t, execute(t, sb, "./returns.wasm", 0).Exit, "one such stack fits")

	ended := make(chan sandbox.Result, 8)
	for range cap(ended) {
		go func() {
			result, _ := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"m"}}) // those that fit end with the test
			ended <- result
		}()
	}
	assert.Contains(t, string((<-ended).Stderr), "stack overflow")
	assert.LessOrEqual(t, memoryOf(t, sb), int64(limit))
}

func TestTakingAReferenceAllocatesNothing(t *testing.T) {
	// Count down from five million, and take a reference to function 0 each time. Then call through such a reference.
	const loop = "\x03\x40\xd2\x00\x1a\x20\x00\x41\x01\x6b\x22\x00\x0d\x00\x0b"
	start := "\x41\x00\xd2\x01\x26\x00" + constant(5_000_000) + "\x41\x00\x11\x01\x00"
	table, declared := "\x04"+block("\x01\x70\x00\x01"), "\x09"+block("\x01\x03\x00\x01\x01")
	sb := limitedTo(t, 16*mebibyte, withSections(table, declared, start, "\x00", loop))
	var result sandbox.Result
	assert.Less(t, allocatedBy(func() { result = execute(t, sb, "m", 0) }), uint64(4*mebibyte))
	assert.Zero(t, result.Exit, "%s", result.Stderr)
}

func TestTablesAndSegmentsCountTowardsTheLimit(t *testing.T) {
	const entries = 1 << 18
	tables := "\x04" + block("\x04"+strings.Repeat("\x70\x00\x00", 4))
	segment := "\x09" + block("\x01\x01\x00"+block(strings.Repeat("\x00", entries)))
	for name, module := range map[string][]byte{
		"tables that may grow": command(tables, "\xd0\x70\x41\x01\xfc\x0f\x00\x1a", ""),
		"a segment":            withSections("", segment, "", "\x00", ""),
	} {
		assert.True(t, execute(t, limitedTo(t, 16*mebibyte, module), "m", 0).OutOfMemory, name)
		assert.Zero(t, execute(t, limitedTo(t, 64*mebibyte, module), "m", 0).Exit, name)
	}
}

func TestTheStartFunctionRunsBeforeTheCommand(t *testing.T) {
	// Function 0 is both, and traps when it runs for the second time.
	global := "\x06" + block("\x01\x7f\x01\x41\x00\x0b")
	const trapTheSecondTime = "\x23\x00\x04\x40\x00\x0b\x41\x01\x24\x00"
	assert.Zero(t, run(t, withSections(global, "", trapTheSecondTime, "\x00", ""), 0).Exit)
	twice := run(t, withSections(global, "\x08"+block("\x00"), trapTheSecondTime, "\x00", ""), 0)
	assert.Contains(t, string(twice.Stderr), "unreachable")
}

func TestAModuleCannotNameWhatTheRewriteAdds(t *testing.T) {
	imports := "\x02" + block("\x01"+block("sandbox_internal")+block("check")+"\x00\x00")
	functions := "\x03" + block("\x02\x00\x01")
	m := manager(t, sandbox.Config{})
	for want, module := range map[string]string{
		"malformed":        string(command("", "\x41\x00\x24\x00", "")), // it sets global 0, and has none
		"sandbox_internal": strings.Replace(string(command("", "", "")), functions, imports+functions, 1),
	} {
		_, err := m.Create(t.Context(), sandbox.Spec{Image: save(t, []byte(module))})
		assert.ErrorIs(t, err, sandbox.ErrBadImage)
		assert.ErrorContains(t, err, want)
	}
}

func TestAnImageThatIsTooCostlyToCompileIsRefused(t *testing.T) {
	for name, image := range map[string]func(*testing.T) string{
		"small": func(t *testing.T) string { return save(t, costly()) },
		"large": func(t *testing.T) string { return testenv.Image(t, "esbuild.wasm") },
	} {
		t.Run(name, func(t *testing.T) {
			m := manager(t, sandbox.Config{})
			spec := sandbox.Spec{Image: image(t), Limits: sandbox.Limits{Memory: 64 * mebibyte}}
			var err error
			assert.Less(t, allocatedBy(func() { _, err = m.Create(t.Context(), spec) }), uint64(64*mebibyte))
			assert.ErrorIs(t, err, sandbox.ErrBadImage)
			assert.ErrorIs(t, err, sandbox.ErrLimit)
			assert.ErrorContains(t, err, "raise the memory limit")
		})
	}
}

// workers counts this process's children, which only Linux can list.
func workers(t *testing.T) (count int) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs /proc")
	}
	statuses, err := filepath.Glob("/proc/[0-9]*/status")
	require.NoError(t, err)
	for _, path := range statuses {
		status, _ := os.ReadFile(path) // the process may have exited
		count += strings.Count(string(status), fmt.Sprintf("\nPPid:\t%d\n", os.Getpid()))
	}
	return count
}

func TestAGuestsOwnModuleIsCompiledWithinItsLimits(t *testing.T) {
	withCostly := func(memory int64) sandbox.Sandbox {
		sb := limitedTo(t, memory, command("", "", ""))
		require.NoError(t, sb.Files().WriteFile(t.Context(), "costly.wasm", costly(), 0))
		return sb
	}
	small := withCostly(16 * mebibyte)
	result := execute(t, small, "./costly.wasm", 0)
	assert.Equal(t, 126, result.ExitCode)
	assert.Contains(t, string(result.Stderr), "raise the memory limit")
	assert.Zero(t, memoryOf(t, small))

	large := withCostly(2048 * mebibyte)
	assert.True(t, execute(t, large, "./costly.wasm", 300*time.Millisecond).TimedOut)
	assert.Zero(t, memoryOf(t, large))
	assert.Zero(t, workers(t), "the compiler ends with the command")
}

func TestACompilationEndsWithItsContextAndHoldsUpNoOther(t *testing.T) {
	m := manager(t, sandbox.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	slow, failed := sandbox.Spec{Image: save(t, costly())}, make(chan error, 1)
	go func() {
		_, err := m.Create(ctx, slow)
		failed <- err
	}()
	for workers(t) == 0 && len(failed) == 0 {
		time.Sleep(5 * time.Millisecond)
	}
	_, err := m.Create(t.Context(), sandbox.Spec{Image: save(t, command("", "", ""))})
	require.NoError(t, err)
	cancel()
	assert.ErrorIs(t, <-failed, context.Canceled)
	assert.Zero(t, workers(t))
}

func TestAProgramThatCannotStartAgainIsToldTheRemedy(t *testing.T) {
	cache, cached, fresh := t.TempDir(), save(t, command("", "", "")), save(t, command("", "\x01", ""))
	create := func(opts wasm.Options, image string) error {
		providers := []provider.Provider{wasm.New(opts)}
		m, err := sandbox.Open(t.Context(), sandbox.Config{StateDir: t.TempDir(), CacheDir: cache, Providers: providers})
		require.NoError(t, err)
		defer m.Close()
		_, err = m.Create(t.Context(), sandbox.Spec{Image: image})
		return err
	}
	require.NoError(t, create(wasm.Options{}, cached))
	t.Setenv(wasm.BreakWorker, "1")
	assert.NoError(t, create(wasm.Options{}, cached), "cached code needs no worker")
	err := create(wasm.Options{}, fresh)
	assert.ErrorContains(t, err, "the database is locked")
	assert.ErrorContains(t, err, "CompileInProcess")
	assert.NoError(t, create(wasm.Options{CompileInProcess: true}, fresh))
}
