package providertest

import (
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

// The cases in this file are in the group Limits.

// createWithMemory creates a sandbox with the given memory limit.
func (e *env) createWithMemory(mebibytes int64) testSandbox {
	return e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: mebibytes * mebibyte}})
}

// runsOutOfMemory requires that cmd is killed for lack of memory, alone or with its sandbox, and reports whether the
// sandbox survived.
func (b testSandbox) runsOutOfMemory(cmd sandbox.Cmd) (sandboxLives bool) {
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

// assertSurvivesOOM requires that cmd runs out of memory, and that its sandbox then has that memory back.
func (b testSandbox) assertSurvivesOOM(cmd sandbox.Cmd) {
	b.Helper()
	if !b.runsOutOfMemory(cmd) {
		assert.True(b, b.caps.Remote, "only a cluster's own limit may end the sandbox: %q", cmd.Args)
		return
	}
	b.eventually("the memory is free", func() bool { return b.run(guest("alloc", "32")).ExitCode == 0 })
}

// sharedMemory checks that shared memory counts against the limit.
func sharedMemory(e *env) {
	for _, kind := range []string{"pin-memfd", "pin-mapping"} {
		e.createWithMemory(64).assertSurvivesOOM(guest(kind, "512"))
	}
	// No kill frees System V segments, so the sandbox may end.
	e.createWithMemory(64).runsOutOfMemory(guest("pin-segments", "512"))
}

// memoryOfMany checks that the limit is on the sum of all processes. No process is near the limit by itself, and
// each waits until it or another is killed.
func memoryOfMany(e *env) {
	// The FIFO is opened once, since a process that came to it after the first kill would wait for ever.
	// Older gVisor releases hang up a process group whose members exit while the agent has others stopped.
	e.createWithMemory(128).assertSurvivesOOM(shell(`
		trap '' HUP
		mkfifo /tmp/gate
		for i in $(seq 16); do
			{ guest alloc 32 hold <&4 >/dev/null; echo $?; } &
		done 4</tmp/gate | { exec 3>/tmp/gate; read first; exec 3>&-; cat >/dev/null; exit $first; }`))
}

// oneLargeRead checks the limit on memory that grows within one system call, which not every guest's kernel can
// interrupt.
func oneLargeRead(e *env) {
	e.createWithMemory(64).assertSurvivesOOM(guest("read-at-once", "160"))
	e.createWithMemory(64).runsOutOfMemory(guest("read-at-once", "1024"))
}

// memoryCountsOnce checks that memory that several processes share is counted once.
func memoryCountsOnce(e *env) {
	assert.Equal(e, "shared", e.createWithMemory(160).output(guest("share", "96")))
}

// filesAreNotMemory checks that a file may be larger than the memory limit.
func filesAreNotMemory(e *env) {
	b := e.create(sandbox.Spec{Persistence: sandbox.Filesystem, Limits: sandbox.Limits{Memory: 32 * mebibyte}})
	b.output(guest("fill", "/big", "128"))
	b.output(guest("hash", "/big"))
	b.output(guest("remove", "/big"))
}

// limitsAtResume checks that memory that was saved with no limits can resume under limits. It is for engines whose
// guests have no fixed size.
func limitsAtResume(e *env) {
	if e.Provider.Isolation() == provider.MicroVM { // its limits are inside it, and so are part of its memory
		from := e.create(sandbox.Spec{Limits: e.smallLimits()}).snapshot(memorySnapshot)
		err := e.tryCreate(sandbox.Spec{From: from, Limits: sandbox.Limits{Memory: 64 * mebibyte}})
		assert.ErrorIs(e, err, sandbox.ErrIncompatible)
		return
	}
	source := e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: sandbox.Unlimited, Processes: sandbox.Unlimited}})
	b := e.create(sandbox.Spec{From: source.snapshot(memorySnapshot), Limits: sandbox.Limits{Memory: 64 * mebibyte}})
	assert.Equal(e, sandbox.DefaultLimits().Processes, b.Info().Limits.Processes)
	b.assertSurvivesOOM(guest("alloc", "256"))
}
