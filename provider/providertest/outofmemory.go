package providertest

import (
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
)

// These cases are in the group Limits.

func (e *env) createWithMemory(mebibytes int64) box {
	return e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: mebibytes * mebibyte}})
}

// runsOutOfMemory requires that cmd is killed for lack of memory, alone or with its sandbox, and says which.
func (b box) runsOutOfMemory(cmd sandbox.Cmd) (sandboxLives bool) {
	b.Helper()
	result, err := b.Exec(b.ctx, cmd)
	if err == nil {
		require.True(b, result.OutOfMemory, "%q: %+v: %s", cmd.Args, result.Exit, result.Stderr)
		return true
	}
	require.ErrorIs(b, err, sandbox.ErrOutOfMemory, "%q", cmd.Args)
	assert.ErrorIs(b, err, sandbox.ErrDead)
	assert.ErrorIs(b, b.Err(), sandbox.ErrOutOfMemory)
	return false
}

// assertSurvives requires that cmd runs out of memory, and that its sandbox then has that memory back.
func (b box) assertSurvives(cmd sandbox.Cmd) {
	b.Helper()
	if !b.runsOutOfMemory(cmd) {
		assert.True(b, b.caps.Remote, "only a cluster's own limit may end the sandbox: %q", cmd.Args)
		return
	}
	b.eventually("the memory is free", func() bool { return b.run(guest("alloc", "32")).ExitCode == 0 })
}

func sharedMemory(e *env) {
	for _, kind := range []string{"pin-memfd", "pin-mapping"} {
		e.createWithMemory(64).assertSurvives(guest(kind, "512"))
	}
	// No kill frees these, so the sandbox may end.
	e.createWithMemory(64).runsOutOfMemory(guest("pin-segments", "512"))
}

// memoryOfMany has no process that is near the limit by itself. Each waits to be killed or for the others to be.
func memoryOfMany(e *env) {
	e.createWithMemory(128).assertSurvives(shell(`
		mkfifo /tmp/gate
		for i in $(seq 16); do
			{ guest alloc 32 hold </tmp/gate >/dev/null; echo $?; } &
		done | { exec 3>/tmp/gate; read first; exec 3>&-; cat >/dev/null; exit $first; }`))
}

// oneLargeRead grows within one system call, which not every guest's kernel can interrupt.
func oneLargeRead(e *env) {
	e.createWithMemory(64).assertSurvives(guest("read-at-once", "160"))
	e.createWithMemory(64).runsOutOfMemory(guest("read-at-once", "1024"))
}

func memoryCountsOnce(e *env) {
	assert.Equal(e, "shared", e.createWithMemory(160).output(guest("share", "96")))
}

func filesAreNotMemory(e *env) {
	b := e.create(sandbox.Spec{Persistence: sandbox.Filesystem, Limits: sandbox.Limits{Memory: 32 * mebibyte}})
	b.output(guest("fill", "/big", "128"))
	b.output(guest("hash", "/big"))
	b.output(guest("remove", "/big"))
}

// limitsAtResume starts from memory that was saved with no limits. It is for engines whose guests have no fixed size.
func limitsAtResume(e *env) {
	source := e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: sandbox.Unlimited, Processes: sandbox.Unlimited}})
	b := e.create(sandbox.Spec{From: source.snapshot(withMemory), Limits: sandbox.Limits{Memory: 64 * mebibyte}})
	assert.Equal(e, sandbox.DefaultLimits().Processes, b.Info().Limits.Processes)
	b.assertSurvives(guest("alloc", "256"))
}
