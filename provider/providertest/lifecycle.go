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
	newCase("CloseEndsEverything", closeEnds),
	newCase("TheLifetimeIsEnforced", lifetime),
	newCase("ClosingTheManagerClosesSandboxes", closeManager),
	newCase("NothingLeaks", leaks),
}

// closeEnds checks that Close ends every process, watcher and later call with ErrClosed.
func closeEnds(e *env) {
	ctx, cancel := context.WithCancel(e.ctx)
	sb, err := e.manager.Create(ctx, e.withDefaults(sandbox.Spec{}))
	cancel() // the context bounds creation only
	require.NoError(e, err)
	b := testSandbox{sb, e, sb.Files()}
	p, _ := b.startAndAwait(guest("hang", "spin"))
	w, err := b.files.Watch(e.ctx, "/tmp", false)
	require.NoError(e, err)
	require.NoError(e, sb.Err())

	require.NoError(e, sb.Close())
	require.NoError(e, sb.Close())
	<-sb.Done()
	_, waitErr := p.Wait(e.ctx)
	_, watchErr := w.Next(e.ctx)
	_, readErr := b.files.ReadFile(e.ctx, "/x")
	for _, err := range []error{sb.Err(), waitErr, watchErr, readErr, b.execError(guest("echo")), p.Kill(e.ctx)} {
		assert.ErrorIs(e, err, sandbox.ErrClosed)
		assert.NotErrorIs(e, err, sandbox.ErrDead)
	}
	assert.Empty(e, testenv.Leftovers(e, e.stateDir))
}

// lifetime checks that a sandbox ends, and is cleaned up, when its lifetime is over.
func lifetime(e *env) {
	b := e.create(sandbox.Spec{Lifetime: 300 * time.Millisecond})
	err := b.execError(guest("hang", "spin"))
	assert.ErrorIs(e, err, sandbox.ErrDead)
	assert.ErrorIs(e, err, sandbox.ErrExpired)
	<-b.Done()
	assert.Empty(e, testenv.Leftovers(e, e.stateDir))
}

// closeManager checks that closing a manager closes its sandboxes.
func closeManager(e *env) {
	dir := testenv.TempDir(e)
	m := e.open(e.T, dir)
	sb, err := m.Create(e.ctx, e.withDefaults(sandbox.Spec{}))
	require.NoError(e, err)
	require.NoError(e, m.Close())
	assert.ErrorIs(e, sb.Err(), sandbox.ErrClosed)
	_, err = m.Create(e.ctx, e.withDefaults(sandbox.Spec{}))
	assert.ErrorIs(e, err, sandbox.ErrClosed)
	assert.Empty(e, testenv.Leftovers(e, dir))
}

func openDescriptors() int {
	entries, _ := os.ReadDir("/proc/self/fd") // zero where there is no /proc
	return len(entries)
}

// leaks checks that finished and cancelled creations leave no file, goroutine or descriptor.
func leaks(e *env) {
	began := time.Now()
	require.NoError(e, e.createDefault().Close())
	cycle := time.Since(began)
	goroutines := runtime.NumGoroutine()
	descriptors := openDescriptors()

	for i := range e.scaled(10, 1000) {
		// Cut each cycle short at another point, and let some finish.
		ctx, cancel := context.WithTimeout(e.ctx, cycle*time.Duration(i%10)/5)
		if sb, err := e.manager.Create(ctx, e.withDefaults(sandbox.Spec{})); err == nil {
			_, _ = sb.Exec(ctx, guest("echo"))
			require.NoError(e, sb.Close())
			require.Empty(e, testenv.HostLeftovers(sb.Info().ID))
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
