package wire

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/provider"
)

const (
	// inputChunk is the most input that one call carries.
	inputChunk = 256 << 10
	// maxEvent is the most output that the host joins into one event.
	maxEvent = 4 * mux.MaxMessage
	// maxProcessListBytes is lower than maxListBytes, since an empty argument takes one byte on the wire and sixteen
	// in memory.
	maxProcessListBytes = proctable.MaxListed
)

// Processes returns the guest's processes.
func (c *Client) Processes() provider.Processes { return processes{c} }

// processes implements [provider.Processes] with calls to the agent.
type processes struct{ *Client }

func (p processes) Start(ctx context.Context, cmd provider.Command) (provider.ProcessID, provider.Output, error) {
	var answer attached
	call, err := p.ask(ctx, request{Op: opStart, Command: &cmd}, &answer)
	if err != nil {
		return 0, nil, err
	}
	return answer.ID, &output{call: call, pid: answer.PID}, nil
}

func (p processes) Attach(ctx context.Context, id provider.ProcessID, offset int64) (provider.Output, error) {
	var answer attached
	call, err := p.ask(ctx, request{Op: opAttach, Process: id, Offset: offset}, &answer)
	if err != nil {
		return nil, err
	}
	return &output{call: call, pid: answer.PID}, nil
}

func (p processes) List(ctx context.Context) ([]provider.ProcessInfo, error) {
	return fetchList[provider.ProcessInfo](ctx, p.Client, request{Op: opProcesses}, maxProcessListBytes)
}

func (p processes) Input(ctx context.Context, id provider.ProcessID, data []byte) error {
	for chunk := range slices.Chunk(data, inputChunk) {
		if err := p.do(ctx, request{Op: opInput, Process: id, Data: chunk}); err != nil {
			return err
		}
	}
	return nil
}

func (p processes) CloseInput(ctx context.Context, id provider.ProcessID) error {
	return p.do(ctx, request{Op: opCloseInput, Process: id})
}

func (p processes) Signal(ctx context.Context, id provider.ProcessID, sig provider.Signal) error {
	return p.do(ctx, request{Op: opSignal, Process: id, Signal: sig})
}

func (p processes) Resize(ctx context.Context, id provider.ProcessID, size provider.WindowSize) error {
	return p.do(ctx, request{Op: opResize, Process: id, Size: size})
}

func (p processes) Kill(ctx context.Context, id provider.ProcessID, timedOut bool) error {
	return p.do(ctx, request{Op: opKill, Process: id, TimedOut: timedOut})
}

// Forget makes no call of its own. The next request carries id, which saves each command a round trip.
func (p processes) Forget(_ context.Context, id provider.ProcessID) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	// The agent forgets all but the newest proctable.MaxExited by itself.
	p.toForget = append(p.toForget[max(0, len(p.toForget)-proctable.MaxExited):], id)
	return nil
}

// An output implements [provider.Output]. Its call carries a position, then data, and then the exit.
type output struct {
	pid      int
	call     *call
	position *position // nil until the first Next
	joined   []byte    // holds the data of an event that came in several messages
}

func (o *output) Next(ctx context.Context) (provider.Event, error) {
	if o.position == nil {
		var start position
		if err := o.call.recvValue(ctx, &start); err != nil {
			return provider.Event{}, err
		}
		o.position = &position{Offset: max(start.Offset, 0)}
	}
	event := provider.Event{Offset: o.position.Offset}
	m, err := o.call.recv(ctx)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return event, err
	case m.Kind == kindValue:
		event.Exit = new(provider.Exit)
		if err := o.call.decode(m.Data, event.Exit); err != nil {
			return event, err
		}
		if code := event.Exit.ExitCode; code >= 0 && code <= 255 {
			return event, nil
		}
	case (m.Kind == kindData || m.Kind == kindStderr) && len(m.Data) > 0:
		event.Data = o.joinWaiting(ctx, m)
		event.Stderr = m.Kind == kindStderr
		o.position.Offset += int64(len(event.Data))
		return event, nil
	}
	return event, o.call.translate(violation("output ended without a valid exit"))
}

// joinWaiting returns the data of m and, if that is large, of the messages of its kind that have come too. A reader
// that has fallen behind then catches up in fewer steps, each of which costs it a switch of goroutines.
func (o *output) joinWaiting(ctx context.Context, m mux.Message) []byte {
	if len(m.Data) < mux.MaxMessage/2 || !o.call.HasNext(m.Kind) {
		return m.Data
	}
	o.joined = append(o.joined[:0], m.Data...)
	for len(o.joined)+mux.MaxMessage <= maxEvent && o.call.HasNext(m.Kind) {
		next, err := o.call.Recv(ctx)
		if err != nil {
			break // the next call of Next meets it again
		}
		o.joined = append(o.joined, next.Data...)
	}
	return o.joined
}

func (o *output) PID() int { return o.pid }

func (o *output) Close() error {
	o.call.Close()
	return nil
}

// serveProcesses serves a call on the guest's commands.
func serveProcesses(ctx context.Context, c *call, p provider.Processes, req request) error {
	switch req.Op {
	case opStart:
		if req.Command == nil || len(req.Command.Args) == 0 {
			return violation("no command")
		}
		id, out, err := p.Start(ctx, *req.Command)
		if err != nil {
			return err
		}
		return sendOutput(ctx, c, id, out)
	case opAttach:
		out, err := p.Attach(ctx, req.Process, req.Offset)
		if err != nil {
			return err
		}
		return sendOutput(ctx, c, req.Process, out)
	case opProcesses:
		list, err := p.List(ctx)
		if err != nil {
			return err
		}
		return sendList(ctx, c, list)
	case opInput:
		return c.acknowledge(ctx, p.Input(ctx, req.Process, req.Data))
	case opCloseInput:
		return c.acknowledge(ctx, p.CloseInput(ctx, req.Process))
	case opSignal:
		return c.acknowledge(ctx, p.Signal(ctx, req.Process, req.Signal))
	case opResize:
		return c.acknowledge(ctx, p.Resize(ctx, req.Process, req.Size))
	case opKill:
		return c.acknowledge(ctx, p.Kill(ctx, req.Process, req.TimedOut))
	}
	return unknownOp(req.Op)
}

// sendOutput answers a start or an attach, and then sends the command's output up to its exit.
func sendOutput(ctx context.Context, c *call, id provider.ProcessID, out provider.Output) error {
	defer func() {
		if holder, ok := out.(Holder); ok && c.Session().Err() != nil {
			holder.Hold()
		} else {
			out.Close()
		}
	}()
	if err := c.sendValue(ctx, attached{id, out.PID()}); err != nil {
		return err
	}
	for isFirst := true; ; isFirst = false {
		event, err := out.Next(ctx)
		if err != nil {
			return err
		}
		if isFirst {
			if err := c.sendValue(ctx, position{event.Offset}); err != nil {
				return err
			}
		}
		if event.Exit != nil {
			return c.sendValue(ctx, event.Exit)
		}
		kind := kindData
		if event.Stderr {
			kind = kindStderr
		}
		if _, err := c.sendBytes(ctx, kind, event.Data); err != nil {
			return err
		}
	}
}
