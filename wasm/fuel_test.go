package wasm_test

import (
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/wasm"
)

// repeating returns a module, with 16 pages of memory, that runs body in a loop of so many turns.
func repeating(turns int, body string) []byte {
	const againUnlessDone = "\x20\x00\x41\x01\x6b\x22\x00\x0d\x00"
	return command("\x05"+block("\x01\x00\x10"), constant(turns)+"\x10\x01", "\x03\x40"+body+againUnlessDone+"\x0b")
}

func checksOf(t *testing.T, module []byte) int {
	count, err := wasm.CountChecks(t.Context(), module)
	require.NoError(t, err)
	return count
}

func TestEveryKindOfEndlessLoopIsInterrupted(t *testing.T) {
	for name, start := range map[string]string{
		"plain":            forever,
		"with a result":    "\x03\x7f\x0c\x00\x0b\x1a",
		"with a parameter": "\x41\x00\x03\x01\x0c\x00\x0b",
		"by a table":       "\x03\x40\x41\x00\x0e\x01\x00\x00\x0b",
		"from an inner":    "\x03\x40\x03\x40\x0c\x01\x0b\x0b",
		"around a call":    "\x03\x40\x41\x00\x10\x01\x0c\x00\x0b",
	} {
		assert.True(t, run(t, command("", start, ""), 20*time.Millisecond).TimedOut, name)
	}
}

func TestTheCollectorRunsBesideEndlessLoops(t *testing.T) {
	sb := limitedTo(t, 64*mebibyte, command("", forever, ""))
	for range runtime.GOMAXPROCS(0) + 1 {
		_, err := sb.Start(t.Context(), sandbox.Cmd{Args: []string{"m"}})
		require.NoError(t, err)
	}
	for range 3 {
		runtime.GC() // it has to stop every goroutine, so it would never return
	}
	assert.NoError(t, sb.Close())
}

func TestALoopRunsEachTurnOnceWhateverItsChecks(t *testing.T) {
	// The helper counts its turns in global 0. The command then traps unless the count is right.
	const turns, count = 100_000, "\x23\x00\x41\x01\x6a\x24\x00"
	global := "\x06" + block("\x01\x7f\x01\x41\x00\x0b")
	start := constant(turns) + "\x10\x01" + "\x23\x00" + constant(turns) + "\x47\x04\x40\x00\x0b"
	for name, helper := range map[string]string{
		"counting in a local":     "\x03\x40" + count + "\x20\x00\x41\x01\x6b\x22\x00\x0d\x00\x0b",
		"counting in a parameter": "\x20\x00\x03\x01" + count + "\x41\x01\x6b\x22\x00\x20\x00\x0d\x00\x1a\x0b",
	} {
		assert.Zero(t, run(t, command(global, start, helper), 0).Exit, name)
	}
}

func TestShortTurnsSeldomLeaveCompiledCode(t *testing.T) {
	// A switch of 100 cases, each of 200 instructions, of which the first is taken.
	var targets, cases strings.Builder
	for i := range 100 {
		targets.WriteString(number(i))
		cases.WriteString("\x0b" + strings.Repeat("\x01", 200) + "\x0c" + number(99-i))
	}
	largeSwitch := strings.Repeat("\x02\x40", 101) + "\x41\x00\x0e" + number(99) + targets.String() + cases.String()
	const turns = 1_000_000
	for name, body := range map[string]string{
		"empty":        "",
		"a small copy": "\x41\x00\x41\x01\x41\x10\xfc\x0a\x00\x00",
		"a switch":     largeSwitch + "\x0b",
	} {
		assert.Less(t, checksOf(t, repeating(turns, body)), turns/1000, name)
	}
}

func TestLongTurnsAreCheckedByWhatTheyDo(t *testing.T) {
	// Each turn runs 50,000 instructions, in stretches that are too short to need a check of their own.
	const turns, stretches, mostUnchecked = 1000, 500, 4 << 20
	stretch, skipped := strings.Repeat("\x01", 100), strings.Repeat("\x01", 600)
	for name, between := range map[string]string{
		"straight":         "",
		"past a branch":    "\x02\x40\x0c\x00" + skipped + "\x0b",
		"past a condition": "\x02\x40\x41\x01\x0d\x00" + skipped + "\x0b",
		"past a table":     "\x02\x40\x02\x40\x41\x00\x0e\x01\x01\x00\x0b" + forever + "\x0b",
		"past an if":       "\x41\x00\x04\x40" + forever + "\x0b",
		"through an if":    "\x41\x01\x04\x40\x05" + forever + "\x0b",
		"through an else":  "\x41\x00\x04\x40" + forever + "\x05\x0b",
		"past a trap":      "\x41\x00\x04\x40\x00\x0b",
	} {
		checks := checksOf(t, repeating(turns, strings.Repeat(stretch+between, stretches)))
		assert.GreaterOrEqual(t, checks, turns*stretches*len(stretch)/mostUnchecked, name)
	}
	fillMebibyte := "\x41\x00\x41\x00" + constant(mebibyte) + "\xfc\x0b\x00"
	assert.GreaterOrEqual(t, checksOf(t, repeating(100, fillMebibyte)), 100/5, "filling memory")
}

func TestCodeThatLeavesItsFunctionIsRefused(t *testing.T) {
	for name, start := range map[string]string{
		"a branch":          "\x0c\x01",
		"a table":           "\x41\x00\x0e\x01\x01\x00",
		"after the end":     "\x0b\x01",
		"a loop, cut short": "\x03",
		"the copy's length": "\x41\x00\x24\x01",
	} {
		_, err := manager(t, sandbox.Config{}).Create(t.Context(), sandbox.Spec{Image: save(t, command("", start, ""))})
		assert.ErrorIs(t, err, sandbox.ErrBadImage, name)
	}
}
