package preview

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/sandbox/sandbox"
)

// resumeTimeout bounds a resume, with any wait for another process to give up the name.
const resumeTimeout = 2 * time.Minute

// Resume returns a [Handler.Wake] for a named sandbox. That finds the sandbox among the manager's or, once for all the
// requests that are waiting, resumes it with changes. start, if set, is then called if no command is running there, as
// when only files were kept, and should start the server.
func Resume(
	m *sandbox.Manager, name string, changes sandbox.Spec, start func(context.Context, sandbox.Sandbox) error,
) func(context.Context) (sandbox.Sandbox, error) {
	r := &resumer{manager: m, name: name, changes: changes, start: start}
	return r.wake
}

type resumer struct {
	manager *sandbox.Manager
	name    string
	changes sandbox.Spec
	start   func(context.Context, sandbox.Sandbox) error

	resuming singleflight.Group
	last     atomic.Pointer[sandbox.Sandbox]
}

func (r *resumer) wake(ctx context.Context) (sandbox.Sandbox, error) {
	if last := r.last.Load(); last != nil && (*last).Err() == nil {
		return *last, nil
	}
	resumed := r.resuming.DoChan("", func() (any, error) {
		// The first request may give up while others still wait.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), resumeTimeout)
		defer cancel()
		sb, err := r.findOrResume(ctx)
		if err == nil {
			r.last.Store(&sb)
		}
		return sb, err
	})
	select {
	case result := <-resumed:
		sb, _ := result.Val.(sandbox.Sandbox) // it is nil with an error
		return sb, result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// findOrResume looks again while the name is in use, since this very manager may be resuming it for another port.
func (r *resumer) findOrResume(ctx context.Context) (sandbox.Sandbox, error) {
	for {
		for _, sb := range r.manager.Find(nil) {
			if sb.Info().Name == r.name {
				return sb, nil
			}
		}
		sb, err := r.manager.Resume(ctx, r.name, r.changes)
		if err == nil {
			return sb, r.startIfIdle(ctx, sb)
		}
		if !errors.Is(err, sandbox.ErrInUse) {
			return nil, err
		}
		select {
		case <-time.After(20 * time.Millisecond):
		case <-ctx.Done():
			return nil, err
		}
	}
}

// startIfIdle closes the sandbox if start fails, so that the next request tries again.
func (r *resumer) startIfIdle(ctx context.Context, sb sandbox.Sandbox) error {
	if r.start == nil {
		return nil
	}
	commands, err := sb.Processes(ctx)
	if err != nil || slices.ContainsFunc(commands, func(p sandbox.ProcessInfo) bool { return p.Exit == nil }) {
		return err
	}
	if err := r.start(ctx, sb); err != nil {
		return errors.Join(err, sb.Close())
	}
	return nil
}
