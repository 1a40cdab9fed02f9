package e2b

import (
	"context"
	"fmt"

	"github.com/sandbox/sandbox"
)

// A processEvent is one message in the stream of Start or Connect.
type processEvent struct {
	Event event `json:"event"`
}

// An event has exactly one of its fields set.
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

// endOf describes an exit as E2B's agent does.
func endOf(exit sandbox.Exit) *ended {
	end := &ended{ExitCode: exit.ExitCode, Exited: true, Status: fmt.Sprint("exit status ", exit.ExitCode)}
	if exit.Signal != 0 {
		end = &ended{ExitCode: -1, Status: fmt.Sprint("signal: ", exit.Signal)}
	}
	if exit.OutOfMemory {
		end.Status += " (out of memory)"
	}
	if end.ExitCode != 0 {
		end.Error = end.Status
	}
	return end
}

// A relay sends a process's start, output and end to a client, in that order.
type relay struct {
	out *stream[processEvent]
	// begun is closed once the start has been sent. Output waits for that.
	begun chan struct{}
	// isBroken is set when a send fails. Output is dropped from then on, since the process outlives its client.
	isBroken bool
	// notice, if set, is sent before any output.
	notice map[string][]byte
}

// A relayWriter sends one of a process's outputs, under E2B's name for that output.
type relayWriter struct {
	*relay
	name string
}

// Write never fails, since that would kill the process.
func (w relayWriter) Write(p []byte) (int, error) {
	<-w.begun
	if !w.isBroken {
		err := w.out.send(processEvent{event{Data: map[string][]byte{w.name: p}}})
		w.isBroken = err != nil
	}
	return len(p), nil
}

// newRelay returns a relay to out, and the writers to give the process.
func newRelay(out *stream[processEvent], isTerminal bool) (r *relay, stdout, stderr relayWriter) {
	r = &relay{out: out, begun: make(chan struct{})}
	if isTerminal {
		return r, relayWriter{r, "pty"}, relayWriter{r, "pty"}
	}
	return r, relayWriter{r, "stdout"}, relayWriter{r, "stderr"}
}

// follow sends the start of p, waits for p to end, and sends the end. If the client leaves, p goes on.
func (r *relay) follow(ctx context.Context, p *sandbox.Process) error {
	defer p.Detach()
	if err := r.begin(p.PID()); err != nil {
		return err
	}
	result, err := p.Wait(ctx)
	if err != nil {
		return err
	}
	if result.TimedOut {
		return context.DeadlineExceeded
	}
	return r.out.send(processEvent{event{End: endOf(result.Exit)}})
}

// begin sends the start and the notice, and then lets output through.
func (r *relay) begin(pid int) error {
	defer close(r.begun)
	if err := r.out.send(processEvent{event{Start: &started{pid}}}); err != nil {
		return err
	}
	if r.notice == nil {
		return nil
	}
	return r.out.send(processEvent{event{Data: r.notice}})
}
