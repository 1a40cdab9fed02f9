package providertest

import (
	"context"
	"os"
	"runtime"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

var lifecycleCases = []testCase{
	needing("CloseEndsEverything", closeEnds),
	needing("TheLifetimeIsEnforced", lifetime),
	needing("ClosingTheManagerClosesSandboxes", closeManager),
	needing("NothingLeaks", leaks),
}

func closeEnds(e *env) {
	ctx, cancel := context.WithCancel(e.ctx)
	sb, err := e.manager.Create(ctx, e.complete(sandbox.Spec{}))
	cancel() // it bounds creation only
	require.NoError(e, err)
	b := box{sb, e, sb.Files()}
	p, _ := b.started(guest("hang", "spin"))
	w, err := b.files.Watch(e.ctx, "/tmp", false)
	require.NoError(e, err)
	require.NoError(e, sb.Err())

	require.NoError(e, sb.Close())
	require.NoError(e, sb.Close())
	<-sb.Done()
	_, waitErr := p.Wait(e.ctx)
	_, watchErr := w.Next(e.ctx)
	_, readErr := b.files.ReadFile(e.ctx, "/x")
	for _, err := range []error{sb.Err(), waitErr, watchErr, readErr, b.refusal(guest("echo")), p.Kill(e.ctx)} {
		assert.ErrorIs(e, err, sandbox.ErrClosed)
		assert.NotErrorIs(e, err, sandbox.ErrDead)
	}
	assert.Empty(e, testenv.Leftovers(e, e.stateDir))
}

func lifetime(e *env) {
	b := e.create(sandbox.Spec{Lifetime: 300 * time.Millisecond})
	err := b.refusal(guest("hang", "spin"))
	assert.ErrorIs(e, err, sandbox.ErrDead)
	assert.ErrorIs(e, err, sandbox.ErrExpired)
	<-b.Done()
	assert.Empty(e, testenv.Leftovers(e, e.stateDir))
}

func closeManager(e *env) {
	dir := testenv.TempDir(e)
	m := e.open(e.T, dir)
	sb, err := m.Create(e.ctx, e.complete(sandbox.Spec{}))
	require.NoError(e, err)
	require.NoError(e, m.Close())
	assert.ErrorIs(e, sb.Err(), sandbox.ErrClosed)
	_, err = m.Create(e.ctx, e.complete(sandbox.Spec{}))
	assert.ErrorIs(e, err, sandbox.ErrClosed)
	assert.Empty(e, testenv.Leftovers(e, dir))
}

func openDescriptors() int {
	entries, _ := os.ReadDir("/proc/self/fd") // zero where there is no /proc
	return len(entries)
}

func leaks(e *env) {
	began := time.Now()
	require.NoError(e, e.plain().Close())
	cycle, goroutines, descriptors := time.Since(began), runtime.NumGoroutine(), openDescriptors()

	for i := range e.scaled(10, 1000) {
		// Cut each cycle short at another point, and let some finish.
		ctx, cancel := context.WithTimeout(e.ctx, cycle*time.Duration(i%10)/5)
		if sb, err := e.manager.Create(ctx, e.complete(sandbox.Spec{})); err == nil {
			_, _ = sb.Exec(ctx, guest("echo"))
			require.NoError(e, sb.Close())
			require.Empty(e, testenv.Traces(sb.Info().ID))
		} else {
			require.ErrorIs(e, err, context.DeadlineExceeded)
		}
		cancel()
		require.Empty(e, testenv.Leftovers(e, e.stateDir))
	}
	e.eventually("goroutines and descriptors are back at their baseline", func() bool {
		return runtime.NumGoroutine() <= goroutines && openDescriptors() <= descriptors
	})
}
