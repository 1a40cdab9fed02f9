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
	needing("ListDetachAndAttach", reattach),
	needing("AnExitWaitsToBeClaimed", unclaimedExit),
	needing("Kill", kill),
	needing("Signal", signal, provider.Signals),
	needing("Terminal", terminal, provider.Terminals),
}

func (b box) processes() []sandbox.ProcessInfo {
	list, err := b.Processes(b.ctx)
	require.NoError(b, err)
	return list
}

func reattach(e *env) {
	b := e.plain()
	cmd := guest("cat")
	cmd.Stdin, cmd.OpenStdin, cmd.Label = strings.NewReader("start "), true, "echo service"
	p, _ := b.started(cmd)
	p.Detach()
	_, err := p.Wait(e.ctx)
	assert.ErrorIs(e, err, sandbox.ErrDetached)

	list := b.processes()
	require.Len(e, list, 1)
	assert.Equal(e, sandbox.ProcessInfo{ID: p.ID(), PID: list[0].PID, Args: cmd.Args, Label: cmd.Label}, list[0])

	again, err := b.Attach(e.ctx, p.ID(), sandbox.AttachOptions{})
	require.NoError(e, err)
	require.NoError(e, again.Input(e.ctx, []byte("again")))
	require.NoError(e, again.CloseInput(e.ctx))
	assert.Equal(e, "start again", string(b.wait(again).Stdout))

	assert.Empty(e, b.processes())
	_, err = b.Attach(e.ctx, p.ID(), sandbox.AttachOptions{})
	assert.ErrorIs(e, err, sandbox.ErrNoProcess)
}

func unclaimedExit(e *env) {
	b := e.plain()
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

func kill(e *env) {
	b := e.plain()
	p, _ := b.started(guest("hang", "sleep"))
	assert.ErrorIs(e, p.Input(e.ctx, []byte("x")), sandbox.ErrInputClosed)
	require.NoError(e, p.Kill(e.ctx))
	assert.Equal(e, provider.Killed(sandbox.SIGKILL), b.wait(p).Exit)
	assert.NoError(e, p.Kill(e.ctx))
	assert.ErrorIs(e, p.Signal(e.ctx, sandbox.SIGKILL), sandbox.ErrNoProcess)
}

func signal(e *env) {
	b := e.plain()
	p, out := b.started(guest("await"))
	require.NoError(e, p.Signal(e.ctx, sandbox.SIGUSR1))
	assert.Zero(e, b.wait(p).Exit)
	assert.Contains(e, out.String(), "user defined signal 1 no terminal")

	p, _ = b.started(guest("hang", "sleep"))
	require.NoError(e, p.Signal(e.ctx, sandbox.SIGTERM))
	assert.Equal(e, provider.Killed(sandbox.SIGTERM), b.wait(p).Exit)
}

func terminal(e *env) {
	b := e.plain()
	onTerminal := func(cmd sandbox.Cmd) sandbox.Cmd {
		cmd.Terminal, cmd.OpenStdin = &sandbox.WindowSize{Rows: 24, Cols: 80}, true
		return cmd
	}
	p, out := b.started(onTerminal(guest("await")))
	require.NoError(e, p.Resize(e.ctx, sandbox.WindowSize{Rows: 50, Cols: 132}))
	assert.Zero(e, b.wait(p).Exit)
	assert.Equal(e, "start 24x80\r\nwindow changed 50x132\r\n", out.String())

	p, _ = b.started(onTerminal(guest("hang", "sleep")))
	require.NoError(e, p.Input(e.ctx, []byte{'C' & 0x1f}))
	assert.Equal(e, provider.Killed(sandbox.SIGINT), b.wait(p).Exit)

	cmd := onTerminal(guest("count"))
	cmd.Stdin, cmd.OpenStdin = strings.NewReader("no newline"), false
	assert.Contains(e, b.output(cmd), "10", "the end of input reaches a terminal")
}
