package e2b

import (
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

// processService returns the procedures of E2B's service process.Process.
func processService() service {
	keepalive := processEvent{event{Keepalive: &empty{}}}
	return service{
		"Start":      streaming(keepalive, call.start),
		"Connect":    streaming(keepalive, call.attach),
		"List":       unary(call.listProcesses),
		"Update":     unary(call.resize),
		"SendInput":  unary(call.sendInput),
		"CloseStdin": unary(call.closeStdin),
		"SendSignal": unary(call.sendSignal),
		"StreamInput": func(procedure string) *connect.Handler {
			return connect.NewClientStreamHandlerSimple(procedure, streamInput, rpcOptions)
		},
	}
}

// A processConfig is a command as a client gives it, and as List shows it.
type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitzero"`
}

// A pty is a client's request for a terminal of some size.
type pty struct{ Size struct{ Cols, Rows uint16 } }

func (p *pty) size() sandbox.WindowSize {
	return sandbox.WindowSize{Rows: p.Size.Rows, Cols: p.Size.Cols}
}

type startRequest struct {
	Process processConfig
	PTY     *pty
	Tag     string
	Stdin   *bool
}

// start is the procedure Start. It starts a command, and streams its events.
func (c call) start(ctx context.Context, req *startRequest, out *stream[processEvent]) error {
	account, err := c.account(ctx)
	if err != nil {
		return err
	}
	dir, err := c.resolve(ctx, req.Process.Cwd)
	if err != nil {
		return err
	}
	note, _ := json.Marshal(label{labelVersion, req.Tag, req.Process.Envs, req.Process.Cwd}) // text always encodes
	if len(note) > maxSettings {
		return badRequest("the variables are larger than %d bytes", maxSettings)
	}
	r, stdout, stderr := newRelay(out, req.PTY != nil)
	cmd := sandbox.Cmd{
		Args: append([]string{req.Process.Cmd}, req.Process.Args...),
		Dir:  dir, User: c.user, Label: labelPrefix + string(note),
		Env:       merged(map[string]string{"USER": account.Name, "LOGNAME": account.Name}, req.Process.Envs),
		OpenStdin: req.PTY != nil || onByDefault(req.Stdin), Stdout: stdout, Stderr: stderr,
	}
	cmd.Args = keepingPath(cmd.Args, cmd.Env)
	if req.PTY != nil {
		cmd.Terminal = new(req.PTY.size())
	}
	if deadline, ok := ctx.Deadline(); ok { // the deadline holds for the command even if its client leaves
		cmd.Timeout = max(time.Until(deadline), 1)
	}
	p, err := c.Start(ctx, cmd)
	if errors.Is(err, fs.ErrNotExist) { // a client would take "not found" for a sandbox that has gone
		return badRequest("%s", messageOf(err))
	}
	if err != nil {
		return err
	}
	c.commands.remember(p)
	if lines := c.entry.takeUnreportedLosses(ctx); lines != "" {
		if req.PTY != nil {
			lines = strings.ReplaceAll(lines, "\n", "\r\n")
		}
		r.notice = map[string][]byte{stderr.name: []byte(lines)}
	}
	return r.follow(ctx, p)
}

// A selection is a request that only names a command.
type selection struct{ Process selector }

// attach is the procedure Connect. The output goes on from where the last client left off, or else from now.
func (c call) attach(ctx context.Context, req *selection, out *stream[processEvent]) error {
	info, err := c.findProcess(ctx, req.Process)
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

// listProcesses is the procedure List.
func (c call) listProcesses(ctx context.Context, _ *empty) (map[string]any, error) {
	all, err := c.runningCommands(ctx)
	list := []map[string]any{}
	for _, p := range all {
		described := map[string]any{"pid": p.PID, "config": processConfig{p.Args[0], asAsked(p.Args)[1:], p.Envs, p.Cwd}}
		if p.Tag != "" {
			described["tag"] = p.Tag
		}
		list = append(list, described)
	}
	return map[string]any{"processes": list}, err
}

// withProcess calls act with a handle of the command that a client has named.
func (c call) withProcess(ctx context.Context, which selector, act func(*sandbox.Process) error) (empty, error) {
	info, err := c.findProcess(ctx, which)
	if err != nil {
		return empty{}, err
	}
	p := c.commands.handle(info.ID)
	if p == nil { // the command was started before a pause, or its handle has been dropped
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

// resize is the procedure Update, which changes the size of a command's terminal.
func (c call) resize(ctx context.Context, req *resizeRequest) (empty, error) {
	if req.PTY == nil {
		return empty{}, badRequest("no size")
	}
	return c.withProcess(ctx, req.Process, func(p *sandbox.Process) error {
		return p.Resize(ctx, req.PTY.size())
	})
}

type inputRequest struct {
	Process selector
	Input   struct{ Stdin, PTY []byte }
}

// sendInput is the procedure SendInput.
func (c call) sendInput(ctx context.Context, req *inputRequest) (empty, error) {
	return c.withProcess(ctx, req.Process, func(p *sandbox.Process) error {
		return p.Input(ctx, append(req.Input.Stdin, req.Input.PTY...))
	})
}

// An inputEvent is one message of StreamInput. Start names the command, to which each later Data goes.
type inputEvent struct {
	Start     *selection
	Data      *inputRequest
	Keepalive *empty
}

// streamInput is the procedure StreamInput.
func streamInput(ctx context.Context, events *connect.ClientStream[inputEvent]) (*empty, error) {
	c := callOf(ctx)
	var which selector
	for events.Receive() {
		message := events.Msg()
		switch {
		case message.Start != nil:
			which = message.Start.Process
		case message.Data != nil:
			if _, err := c.sendInput(ctx, &inputRequest{which, message.Data.Input}); err != nil {
				return nil, asProcedureError(err)
			}
		}
	}
	return &empty{}, events.Err()
}

// closeStdin is the procedure CloseStdin.
func (c call) closeStdin(ctx context.Context, req *selection) (empty, error) {
	return c.withProcess(ctx, req.Process, func(p *sandbox.Process) error { return p.CloseInput(ctx) })
}

type signalRequest struct {
	Process selector
	Signal  any
}

// sendSignal is the procedure SendSignal. A client may give the signal by its name or by its number.
func (c call) sendSignal(ctx context.Context, req *signalRequest) (empty, error) {
	return c.withProcess(ctx, req.Process, func(p *sandbox.Process) error {
		switch fmt.Sprint(req.Signal) {
		case "SIGNAL_SIGKILL", "9":
			return p.Kill(ctx)
		case "SIGNAL_SIGTERM", "15":
			return p.Signal(ctx, sandbox.SIGTERM)
		}
		return badRequest("the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")
	})
}
