package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/audit"
)

// pass is the one point where actions are decided. They go ahead together, once
// that is on the disk, or not at all. The receipt is for the last.
func (b *box) pass(ctx context.Context, actions ...audit.Action) (*receipt, error) {
	if actions[0].Host == "" { // a guest has no secret to put in its traffic that the gateway does not mask
		b.hideSecrets(ctx)
	}
	records := make([]audit.Record, len(actions))
	for i, action := range actions {
		if refusal := b.ask(ctx, action); refusal != nil {
			return nil, errors.Join(fmt.Errorf("%s %w: %w", action.Kind, ErrRefused, refusal), b.deny(action, refusal.Error()))
		}
		records[i] = audit.Record{Action: action, Verdict: audit.Allowed}
	}
	seq, err := b.append(records...)
	if err != nil {
		return nil, err
	}
	return &receipt{box: b, seq: seq}, nil
}

func (b *box) ask(ctx context.Context, action audit.Action) error {
	decide := b.shared.cfg.Decide
	if decide == nil {
		return nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(b.lifetime, func() { cancel(context.Cause(b.lifetime)) })()
	action.Args, action.Env, action.Secrets = slices.Clone(action.Args), slices.Clone(action.Env), slices.Clone(action.Secrets)
	refusal := decide(ctx, b.listing(), action)
	return cmp.Or(context.Cause(ctx), refusal) // an answer that comes too late allows nothing
}

// deny records a refusal, whoever made it.
func (b *box) deny(action audit.Action, reason string) error {
	_, err := b.append(audit.Record{Action: action, Verdict: audit.Denied, Reason: reason})
	return err
}

func (b *box) append(records ...audit.Record) (int64, error) {
	if b.log == nil {
		return 0, nil
	}
	seq, err := b.log.Append(records...)
	return seq, b.explainLog(err)
}

func (b *box) explainLog(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, os.ErrClosed) && b.lifetime.Err() != nil:
		return context.Cause(b.lifetime)
	}
	return fmt.Errorf("%w: %w", ErrNotRecorded, err)
}

// remark records what decides nothing. If that fails, the sandbox is stopped.
func (b *box) remark(r audit.Record) {
	if b.log != nil {
		_, _ = b.log.Note(r) // supervise hears of it
	}
}

// stopUnrecorded ends a sandbox whose log has failed, as a timeout would: it saves first.
func (b *box) stopUnrecorded() {
	cause := fmt.Errorf("%w: %w", ErrDead, b.explainLog(b.log.Err()))
	if !b.isReady.Load() {
		b.end(cause)
		return
	}
	b.update(func() {
		if b.overdue == nil {
			b.beginExpiry(time.Now(), cause)
		}
	})
}

// A receipt is an allowed action whose outcome is still to be recorded.
type receipt struct {
	box *box
	seq int64
	// sent counts the bytes that left the guest, and received those that entered it.
	sent, received atomic.Int64
	once           sync.Once
}

// done counts the first time only.
func (r *receipt) done(outcome audit.Outcome, err error) {
	r.once.Do(func() {
		if outcome.Sent, outcome.Received = outcome.Sent+r.sent.Load(), outcome.Received+r.received.Load(); err != nil {
			outcome.Error = err.Error()
		}
		r.box.remark(audit.Record{Action: audit.Action{Kind: audit.Done}, Of: r.seq, Outcome: outcome})
	})
}

// ends records an outcome that is only a failure or none, and returns err.
func (r *receipt) ends(err error) error {
	r.done(audit.Outcome{}, err)
	return err
}

type countingReader struct {
	io.Reader
	count *atomic.Int64
}

func (r countingReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.count.Add(int64(n))
	return n, err
}
