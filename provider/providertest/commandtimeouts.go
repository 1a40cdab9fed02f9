package providertest

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

// The cases in this file are about commands that could outlast their timeout or their context.

// A stalledWriter blocks in its first write until the test ends.
type stalledWriter struct {
	stalled, released chan struct{}
	writes            atomic.Int32
}

// stalledWriter returns a writer that is released when the case ends.
func (e *env) stalledWriter() *stalledWriter {
	w := &stalledWriter{stalled: make(chan struct{}), released: make(chan struct{})}
	e.Cleanup(func() {
		close(w.released)
		assert.LessOrEqual(e, w.writes.Load(), int32(1), "no write follows one that has stalled")
	})
	return w
}

func (w *stalledWriter) Write(data []byte) (int, error) {
	if w.writes.Add(1) == 1 {
		close(w.stalled)
	}
	<-w.released
	return len(data), nil
}

// startStalled starts a command that has more output than any buffer holds, and waits until its writer stalls.
func (b testSandbox) startStalled() *sandbox.Process {
	cmd := guest("flood", "1000000000")
	w := b.stalledWriter()
	cmd.Stdout = w
	p, err := b.Start(b.ctx, cmd)
	require.NoError(b, err)
	<-w.stalled
	return p
}

// stalledOutput checks that a blocked Stdout does not hold up a cancellation, Detach, Kill, a timeout or Close.
func stalledOutput(e *env) {
	b := e.createDefault()
	for _, cmd := range []sandbox.Cmd{guest("flood", "1000000000"), guest("echo", "it has exited by then")} {
		w := e.stalledWriter()
		cmd.Stdout = w
		ctx, cancel := context.WithCancel(e.ctx)
		go func() {
			<-w.stalled
			cancel()
		}()
		result, err := b.Exec(ctx, cmd)
		assert.ErrorIs(e, err, context.Canceled)
		assert.Positive(e, result.StdoutDropped)
	}

	p := b.startStalled()
	p.Detach()
	assert.Zero(e, p.Offset(), "what has stalled is not delivered")
	w := e.stalledWriter()
	p, err := b.Attach(e.ctx, p.ID(), sandbox.AttachOptions{Stdout: w})
	require.NoError(e, err)
	<-w.stalled
	other := b.startStalled()
	require.NoError(e, p.Kill(e.ctx))

	// A slow machine may need a longer timeout before the command writes anything.
	var result sandbox.Result
	for timeout := 300 * time.Millisecond; result.StdoutDropped == 0; timeout *= 3 {
		cmd := guest("flood", "1000000000")
		cmd.Stdout = e.stalledWriter()
		cmd.Timeout = timeout
		result = b.run(cmd)
		require.True(e, result.TimedOut)
	}
	assert.Equal(e, provider.Killed(sandbox.SIGKILL), b.wait(p).Exit)

	require.NoError(e, b.Close())
	_, err = other.Wait(e.ctx)
	assert.ErrorIs(e, err, sandbox.ErrClosed)
}

// killOnceStarted runs a script, and cancels its context at the first output.
func (b testSandbox) killOnceStarted(script string) {
	ctx, cancel := context.WithCancel(b.ctx)
	defer cancel()
	cmd := shell(script)
	cmd.Stdout = writerFunc(func(p []byte) (int, error) {
		cancel()
		return len(p), nil
	})
	result, err := b.Exec(ctx, cmd)
	require.ErrorIs(b, err, context.Canceled, "%s", result.Stderr)
}

// daemon returns a script that runs prepare, and then leaves a sleep behind that has neither its parent nor its
// session.
func daemon(prepare string, seconds int) string {
	return fmt.Sprintf("(%s || exit; setsid sh -c 'touch /tmp/%[2]d; exec sleep %[2]d' &) || exit; "+
		"until [ -e /tmp/%[2]d ]; do sleep 0.01; done; ", prepare, seconds)
}

// evadedTimeout checks that killing a command also kills the descendants that try to hide, and no other command's.
func evadedTimeout(e *env, spec sandbox.Spec) {
	b := e.create(spec)
	b.output(shell(daemon("ulimit -m 5000", 3000)))
	b.output(shell("sleep 0.02")) // start times count in ticks
	b.killOnceStarted(daemon("ulimit -m 1000", 3001) + daemon("ulimit -S -m 0", 3002) +
		daemon("ulimit -m unlimited", 3003) + "echo start; sleep 3004")
	left := b.commandLines()
	assert.Contains(e, left, "sleep 3000", "another command's daemon was killed")
	assert.NotRegexp(e, "sleep 300[1-4]", left)

	// Each of these lives just long enough to start the next, in a new session.
	b.write("/tmp/hop", "echo >>/tmp/hops; setsid sh /tmp/hop &")
	b.killOnceStarted(": >/tmp/hops; sh /tmp/hop; until [ $(wc -l </tmp/hops) -gt 5 ]; do :; done; echo start; sleep 3005")
	hops := b.read("/tmp/hops")
	b.output(shell("sleep 0.3"))
	assert.Len(e, b.read("/tmp/hops"), len(hops), "a process that keeps changing its pid lives on")
}

// timeoutInMemory checks that a command's timeout still applies after a fork or a resume with memory.
func timeoutInMemory(e *env) {
	b := e.create(sandbox.Spec{Persistence: sandbox.Memory, Limits: e.smallLimits()})
	unlimited, _ := b.startAndAwait(guest("hang", "sleep"))
	// The timeout must not pass before the pause, however slow the machine.
	for timeout := 2 * time.Second; ; timeout *= 4 {
		cmd := guest("hang", "sleep")
		cmd.Timeout = timeout
		cmd.Label = "limited"
		limited, err := b.Start(e.ctx, cmd)
		require.NoError(e, err)
		forks, err := b.Fork(e.ctx, 1, sandbox.ForkOptions{Memory: true})
		require.NoError(e, err)
		fork := e.wrap(forks[0])
		require.NoError(e, b.Pause(e.ctx))
		b = e.resume(e.manager, b.Info().Name, sandbox.Spec{})
		if !strings.Contains(b.runningLabels(), "limited") {
			continue
		}
		for _, successor := range []testSandbox{fork, b} {
			p, err := successor.Attach(e.ctx, limited.ID(), sandbox.AttachOptions{})
			require.NoError(e, err)
			assert.True(e, successor.wait(p).TimedOut)
			p, err = successor.Attach(e.ctx, unlimited.ID(), sandbox.AttachOptions{})
			require.NoError(e, err)
			require.NoError(e, p.Kill(e.ctx))
			assert.Equal(e, provider.Killed(sandbox.SIGKILL), successor.wait(p).Exit)
		}
		return
	}
}

// runningLabels returns the labels of the running processes, one on each line.
func (b testSandbox) runningLabels() (labels string) {
	all, err := b.Processes(b.ctx)
	require.NoError(b, err)
	for _, p := range all {
		if p.Exit == nil {
			labels += p.Label + "\n"
		}
	}
	return labels
}
