package providertest

import (
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

var processCases = []testCase{
	newCase("ListDetachAndAttach", reattach),
	newCase("AnExitWaitsToBeClaimed", unclaimedExit),
	newCase("Kill", kill),
	newCase("Signal", signal, provider.Signals),
	newCase("Terminal", terminal, provider.Terminals),
}

func (b testSandbox) processes() []sandbox.ProcessInfo {
	list, err := b.Processes(b.ctx)
	require.NoError(b, err)
	return list
}

// reattach checks that a detached process is listed, and can be attached again with all its output.
func reattach(e *env) {
	b := e.createDefault()
	cmd := guest("cat")
	cmd.Stdin = strings.NewReader("start ")
	cmd.OpenStdin = true
	cmd.Label = "echo service"
	p, _ := b.startAndAwait(cmd)
	p.Detach()
	_, err := p.Wait(e.ctx)
	assert.ErrorIs(e, err, sandbox.ErrDetached)

	list := b.processes()
	require.Len(e, list, 1)
	want := sandbox.ProcessInfo{ID: p.ID(), PID: list[0].PID, Args: cmd.Args, Label: cmd.Label}
	want.Offset = int64(len("start "))
	assert.Equal(e, want, list[0])

	again, err := b.Attach(e.ctx, p.ID(), sandbox.AttachOptions{})
	require.NoError(e, err)
	require.NoError(e, again.Input(e.ctx, []byte("again")))
	require.NoError(e, again.CloseInput(e.ctx))
	assert.Equal(e, "start again", string(b.wait(again).Stdout))

	assert.Empty(e, b.processes())
	_, err = b.Attach(e.ctx, p.ID(), sandbox.AttachOptions{})
	assert.ErrorIs(e, err, sandbox.ErrNoProcess)
}

// unclaimedExit checks that the exit of a detached process is kept until someone attaches.
func unclaimedExit(e *env) {
	b := e.createDefault()
	cmd := guest("hang", "sleep")
	cmd.Timeout = time.Second
	p, err := b.Start(e.ctx, cmd)
	require.NoError(e, err)
	p.Detach()
	if result, err := p.Wait(e.ctx); err == nil {
		assert.True(e, result.TimedOut) // the start took the whole second
		return
	}
	b.eventually("the timeout has killed it", func() bool { return b.processes()[0].Exit != nil })
	again, err := b.Attach(e.ctx, p.ID(), sandbox.AttachOptions{})
	require.NoError(e, err)
	assert.True(e, b.wait(again).TimedOut)
}

// kill checks Kill, and the calls that follow it.
func kill(e *env) {
	b := e.createDefault()
	p, _ := b.startAndAwait(guest("hang", "sleep"))
	assert.ErrorIs(e, p.Input(e.ctx, []byte("x")), sandbox.ErrInputClosed)
	require.NoError(e, p.Kill(e.ctx))
	assert.Equal(e, provider.Killed(sandbox.SIGKILL), b.wait(p).Exit)
	assert.NoError(e, p.Kill(e.ctx))
	assert.ErrorIs(e, p.Signal(e.ctx, sandbox.SIGKILL), sandbox.ErrNoProcess)
}

// signal checks that a signal reaches a handler, or ends a process that has no handler.
func signal(e *env) {
	b := e.createDefault()
	p, out := b.startAndAwait(guest("await"))
	require.NoError(e, p.Signal(e.ctx, sandbox.SIGUSR1))
	assert.Zero(e, b.wait(p).Exit)
	assert.Contains(e, out.String(), "user defined signal 1 no terminal")

	p, _ = b.startAndAwait(guest("hang", "sleep"))
	require.NoError(e, p.Signal(e.ctx, sandbox.SIGTERM))
	assert.Equal(e, provider.Killed(sandbox.SIGTERM), b.wait(p).Exit)
}

// terminal checks a terminal's size, its interrupt key and the end of its input.
func terminal(e *env) {
	b := e.createDefault()
	onTerminal := func(cmd sandbox.Cmd) sandbox.Cmd {
		cmd.Terminal = &sandbox.WindowSize{Rows: 24, Cols: 80}
		cmd.OpenStdin = true
		return cmd
	}
	p, out := b.startAndAwait(onTerminal(guest("await")))
	require.NoError(e, p.Resize(e.ctx, sandbox.WindowSize{Rows: 50, Cols: 132}))
	assert.Zero(e, b.wait(p).Exit)
	assert.Equal(e, "start 24x80\r\nwindow changed 50x132\r\n", out.String())

	p, _ = b.startAndAwait(onTerminal(guest("hang", "sleep")))
	require.NoError(e, p.Input(e.ctx, []byte{'C' & 0x1f}))
	assert.Equal(e, provider.Killed(sandbox.SIGINT), b.wait(p).Exit)

	cmd := onTerminal(guest("count"))
	cmd.Stdin = strings.NewReader("no newline")
	cmd.OpenStdin = false
	assert.Contains(e, b.output(cmd), "10", "the end of input reaches a terminal")
}
