package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/sandbox/sandbox"
)

func processService() service {
	keepalive := processEvent{event{Keepalive: &empty{}}}
	return service{
		"Start": streaming(keepalive, call.start), "Connect": streaming(keepalive, call.attach),
		"List": unary(call.listProcesses), "Update": unary(call.resize), "SendInput": unary(call.sendInput),
		"CloseStdin": unary(call.closeStdin), "SendSignal": unary(call.sendSignal),
		"StreamInput": func(procedure string) *connect.Handler {
			return connect.NewClientStreamHandlerSimple(procedure, streamInput, rpcOptions)
		},
	}
}

type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitzero"`
}

type pty struct{ Size struct{ Cols, Rows uint16 } }

func (p *pty) size() sandbox.WindowSize {
	return sandbox.WindowSize{Rows: p.Size.Rows, Cols: p.Size.Cols}
}

type processEvent struct {
	Event event `json:"event"`
}

type event struct {
	Start     *started          `json:"start,omitzero"`
	Data      map[string][]byte `json:"data,omitzero"`
	End       *ended            `json:"end,omitzero"`
	Keepalive *empty            `json:"keepalive,omitzero"`
}

type started struct {
	PID int `json:"pid"`
}

type ended struct {
	ExitCode int    `json:"exitCode"`
	Exited   bool   `json:"exited"`
	Status   string `json:"status"`
	Error    string `json:"error,omitzero"`
}

func endOf(exit sandbox.Exit) *ended {
	end := &ended{ExitCode: exit.ExitCode, Exited: true, Status: fmt.Sprint("exit status ", exit.ExitCode)}
	if exit.Signal != 0 {
		end.ExitCode, end.Exited, end.Status = -1, false, fmt.Sprint("signal: ", exit.Signal)
	}
	if exit.OutOfMemory {
		end.Status += " (out of memory)"
	}
	if end.ExitCode != 0 {
		end.Error = end.Status
	}
	return end
}

// A relay sends a process's output, once its start has been.
type relay struct {
	out   *stream[processEvent]
	begun chan struct{}
	// isBroken drops output from then on. The process is to outlive its client.
	isBroken bool
	// notice, if set, is sent before any output.
	notice map[string][]byte
}

type relayWriter struct {
	*relay
	name string
}

func (w relayWriter) Write(p []byte) (int, error) {
	<-w.begun
	w.isBroken = w.isBroken || w.out.send(processEvent{event{Data: map[string][]byte{w.name: p}}}) != nil
	return len(p), nil
}

func newRelay(out *stream[processEvent], isTerminal bool) (r *relay, stdout, stderr relayWriter) {
	r = &relay{out: out, begun: make(chan struct{})}
	if isTerminal {
		return r, relayWriter{r, "pty"}, relayWriter{r, "pty"}
	}
	return r, relayWriter{r, "stdout"}, relayWriter{r, "stderr"}
}

func (r *relay) follow(ctx context.Context, p *sandbox.Process) error {
	defer p.Detach()
	err := r.out.send(processEvent{event{Start: &started{p.PID()}}})
	if err == nil && r.notice != nil {
		err = r.out.send(processEvent{event{Data: r.notice}})
	}
	close(r.begun)
	if err != nil {
		return err
	}
	switch result, err := p.Wait(ctx); {
	case err != nil:
		return err
	case result.TimedOut:
		return context.DeadlineExceeded
	default:
		return r.out.send(processEvent{event{End: endOf(result.Exit)}})
	}
}

type startRequest struct {
	Process processConfig
	PTY     *pty
	Tag     string
	Stdin   *bool
}

func (c call) start(ctx context.Context, asked *startRequest, out *stream[processEvent]) error {
	account, err := c.account(ctx)
	dir, dirErr := c.resolve(ctx, asked.Process.Cwd)
	if err := cmp.Or(err, dirErr); err != nil {
		return err
	}
	note, _ := json.Marshal(label{labelVersion, asked.Tag, asked.Process.Envs, asked.Process.Cwd}) // it is only text
	if len(note) > maxSettings {
		return badRequest("the variables are larger than %d bytes", maxSettings)
	}
	r, stdout, stderr := newRelay(out, asked.PTY != nil)
	cmd := sandbox.Cmd{
		Args: append([]string{asked.Process.Cmd}, asked.Process.Args...), Dir: dir, User: c.user, Label: labelPrefix + string(note),
		Env:       merged(map[string]string{"USER": account.Name, "LOGNAME": account.Name}, asked.Process.Envs),
		OpenStdin: asked.PTY != nil || isOn(asked.Stdin), Stdout: stdout, Stderr: stderr,
	}
	if asked.PTY != nil {
		cmd.Terminal = new(asked.PTY.size())
	}
	if deadline, ok := ctx.Deadline(); ok { // it holds for the command even if its client leaves
		cmd.Timeout = max(time.Until(deadline), 1)
	}
	p, err := c.Start(ctx, cmd)
	if errors.Is(err, fs.ErrNotExist) { // which a client would take for a sandbox that has gone
		return badRequest("%v", err)
	}
	if err != nil {
		return err
	}
	c.commands.remember(p)
	if lines := c.entry.takeUntoldLosses(ctx); lines != "" {
		if asked.PTY != nil {
			lines = strings.ReplaceAll(lines, "\n", "\r\n")
		}
		r.notice = map[string][]byte{stderr.name: []byte(lines)}
	}
	return r.follow(ctx, p)
}

type selection struct{ Process selector }

// attach goes on from where the last view left off, or else from now.
func (c call) attach(ctx context.Context, asked *selection, out *stream[processEvent]) error {
	info, err := c.findProcess(ctx, asked.Process)
	if err != nil {
		return err
	}
	r, stdout, stderr := newRelay(out, info.Terminal)
	opts := sandbox.AttachOptions{Stdout: stdout, Stderr: stderr, Offset: math.MaxInt64}
	if last := c.commands.handle(info.ID); last != nil {
		opts.Offset = last.Offset()
	}
	p, err := c.Attach(ctx, info.ID, opts)
	if err != nil {
		return err
	}
	c.commands.remember(p)
	return r.follow(ctx, p)
}

func (c call) listProcesses(ctx context.Context, _ *empty) (map[string]any, error) {
	all, err := c.running(ctx)
	list := []map[string]any{}
	for _, p := range all {
		described := map[string]any{"pid": p.PID, "config": processConfig{p.Args[0], p.Args[1:], p.Envs, p.Cwd}}
		if p.Tag != "" {
			described["tag"] = p.Tag
		}
		list = append(list, described)
	}
	return map[string]any{"processes": list}, err
}

func (c call) withProcess(ctx context.Context, which selector, act func(*sandbox.Process) error) (empty, error) {
	info, err := c.findProcess(ctx, which)
	if err != nil {
		return empty{}, err
	}
	p := c.commands.handle(info.ID)
	if p == nil { // it was started before a pause
		if p, err = c.Attach(ctx, info.ID, sandbox.AttachOptions{Offset: math.MaxInt64}); err != nil {
			return empty{}, err
		}
		p.Detach()
		c.commands.remember(p)
	}
	return empty{}, act(p)
}

type resizeRequest struct {
	Process selector
	PTY     *pty
}

func (c call) resize(ctx context.Context, asked *resizeRequest) (empty, error) {
	if asked.PTY == nil {
		return empty{}, badRequest("no size")
	}
	return c.withProcess(ctx, asked.Process, func(p *sandbox.Process) error { return p.Resize(ctx, asked.PTY.size()) })
}

type inputRequest struct {
	Process selector
	Input   struct{ Stdin, PTY []byte }
}

func (c call) sendInput(ctx context.Context, asked *inputRequest) (empty, error) {
	return c.withProcess(ctx, asked.Process, func(p *sandbox.Process) error { return p.Input(ctx, append(asked.Input.Stdin, asked.Input.PTY...)) })
}

type inputEvent struct {
	Start     *selection
	Data      *inputRequest
	Keepalive *empty
}

func streamInput(ctx context.Context, events *connect.ClientStream[inputEvent]) (*empty, error) {
	var which selector
	for events.Receive() {
		if e := events.Msg(); e.Start != nil {
			which = e.Start.Process
		} else if e.Data != nil {
			if _, err := ctx.Value(callKey{}).(call).sendInput(ctx, &inputRequest{which, e.Data.Input}); err != nil {
				return nil, asProcedureError(err)
			}
		}
	}
	return &empty{}, events.Err()
}

func (c call) closeStdin(ctx context.Context, asked *selection) (empty, error) {
	return c.withProcess(ctx, asked.Process, func(p *sandbox.Process) error { return p.CloseInput(ctx) })
}

type signalRequest struct {
	Process selector
	Signal  any
}

func (c call) sendSignal(ctx context.Context, asked *signalRequest) (empty, error) {
	return c.withProcess(ctx, asked.Process, func(p *sandbox.Process) error {
		switch fmt.Sprint(asked.Signal) {
		case "SIGNAL_SIGKILL", "9":
			return p.Kill(ctx)
		case "SIGNAL_SIGTERM", "15":
			return p.Signal(ctx, sandbox.SIGTERM)
		}
		return badRequest("the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")
	})
}
