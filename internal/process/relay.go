package process

import (
	"context"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/provider"
)

// Relay takes the place of Follow for a command whose output goes, event by event, to another process. With
// shouldForget the command leaves the guest's list once its exit has been read. The result must be closed.
func (p *Process) Relay(shouldForget bool) provider.Output {
	p.result.ExitCode = -1
	return &relay{process: p, shouldForget: shouldForget, err: errs.ErrDetached, endUse: p.runner.Life.Use()}
}

// A relay is the output that [Process.Relay] returns. It allows one caller at a time.
type relay struct {
	process      *Process
	shouldForget bool
	// err is the outcome if the relay were closed now.
	err    error
	endUse func()
}

func (r *relay) PID() int { return r.process.PID() }

func (r *relay) Next(ctx context.Context) (provider.Event, error) {
	p := r.process
	p.isWriting.Store(false)
	defer p.isWriting.Store(true) // the time until the next call is the other process's, and not the guest's
	event, err := p.output.Next(ctx)
	switch {
	case err != nil && ctx.Err() == nil:
		r.err = p.runner.Life.Explain(err)
		return event, r.err
	case err != nil:
		return event, err
	case event.Exit != nil:
		p.result.Exit, r.err = *event.Exit, nil
		if r.shouldForget {
			p.forget()
		}
		p.receipt.Record(p.outcome(), nil) // before the other process can act on the exit
	}
	p.count(event.Data)
	return event, nil
}

func (r *relay) Close() error {
	p := r.process
	defer r.endUse()
	defer close(p.done)
	defer p.detach(nil)
	p.receipt.Record(p.outcome(), r.err)
	return p.output.Close()
}

// KillRelayed is the other process's [provider.Processes.Kill].
func (p *Process) KillRelayed(timedOut bool) error { return p.kill(timedOut) }
