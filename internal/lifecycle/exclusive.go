package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"
)

// Exclusive runs work while no other such operation does, if the state then allows op. Whatever changes
// a sandbox's mounts, names or limits, or saves it, runs here. A guest can stall that work, so its context
// ends after [Options.SaveTimeout], and when the sandbox ends.
func (m *Machine) Exclusive(ctx context.Context, op Operation, work func(context.Context) error) error {
	ctx, cancel := SaveContext(ctx, m.opts.SaveTimeout)
	defer cancel()
	defer context.AfterFunc(m.alive, cancel)()

	err := m.lockAndRun(ctx, op, work)
	switch {
	case err == nil:
		return nil
	case m.Err() != nil:
		return m.Err()
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return err
}

func (m *Machine) lockAndRun(ctx context.Context, op Operation, work func(context.Context) error) error {
	select {
	case m.exclusive <- struct{}{}:
		defer func() { <-m.exclusive }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := cmp.Or(m.Check(op), ctx.Err()); err != nil {
		return err
	}
	return work(ctx)
}

// ExclusiveInAnyState is Exclusive for a sandbox's start and its release, which run in any state and have no timeout.
func (m *Machine) ExclusiveInAnyState(work func() error) error {
	m.exclusive <- struct{}{}
	defer func() { <-m.exclusive }()
	return work()
}

// SaveContext bounds a save, a snapshot or a mount.
func SaveContext(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	cause := fmt.Errorf("the operation took more than %v: %w", timeout, context.DeadlineExceeded)
	return context.WithTimeoutCause(ctx, timeout, cause)
}

// Uninterrupted returns a context for a step that must not be given up half way. It ignores the end
// of ctx, and ends only after [Options.SaveTimeout] or with the sandbox.
func (m *Machine) Uninterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), m.opts.SaveTimeout)
	stop := context.AfterFunc(m.alive, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// A Freezer stops all of a guest's commands, and lets them go on.
type Freezer interface {
	Freeze(context.Context) error
	Thaw(context.Context) error
}

// WhileFrozen runs work while the guest stands still. It is called within Exclusive.
// It leaves the guest frozen only if the sandbox then takes no more work.
func (m *Machine) WhileFrozen(ctx context.Context, guest Freezer, work func() error) error {
	m.setFrozen(true)
	defer m.setFrozen(false)
	// The freeze ignores ctx, since a thaw that overtook a cancelled freeze would leave the guest stopped.
	if err := m.requestOrFail("stop its commands", guest.Freeze); err != nil {
		return err
	}
	err := runUnlessEnded(ctx, work)
	if m.Check(Work) != nil {
		return err
	}
	if err == nil {
		_ = AwaitCohort(ctx) // the work stands, and Cohort.Err has the group discard it
	}
	return errors.Join(err, m.requestOrFail("let its commands go on", guest.Thaw))
}

func runUnlessEnded(ctx context.Context, work func() error) error {
	if err := cmp.Or(ctx.Err(), AwaitCohort(ctx)); err != nil {
		return err
	}
	return work()
}

func (m *Machine) setFrozen(isFrozen bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.isFrozen = isFrozen
}

// IsFrozen reports whether WhileFrozen is running.
// It is false once that has returned, even if it left the guest frozen.
func (m *Machine) IsFrozen() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.isFrozen
}

// requestOrFail ends the sandbox if the guest does not carry out a request that its state depends on.
func (m *Machine) requestOrFail(what string, request func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(m.alive, max(time.Minute, m.opts.KillGrace))
	defer cancel()
	err := request(ctx)
	if err == nil {
		return nil
	}
	if m.Err() == nil {
		//nolint:errorlint // err may be a context's, and the caller's context did not end
		m.Fail(fmt.Errorf("the guest did not %s when asked: %v", what, err))
	}
	return m.Err()
}
