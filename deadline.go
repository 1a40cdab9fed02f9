package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandbox/sandbox/audit"
)

var (
	errLifetime = fmt.Errorf("%w: its lifetime ended", ErrExpired)
	errIdle     = fmt.Errorf("%w: it was idle", ErrExpired)
)

// A schedule is when the reconcile loop is to act on a sandbox. Zero times are never.
type schedule struct {
	deadline time.Time
	// calls counts those in progress, and lastUsed is when the last one ended.
	calls    int
	lastUsed time.Time
	// nextSave is for the volumes, and is zero too while they are being saved.
	nextSave time.Time
	// overdue, once set, is why the sandbox is cut off and takes no more work.
	overdue error
}

// startClocks begins the lifetime and the idle time, whatever a warm-up did.
func (b *box) startClocks() {
	b.update(func() {
		if b.lastUsed, b.deadline = time.Now(), (time.Time{}); b.spec.Lifetime > 0 {
			b.deadline = b.lastUsed.Add(b.spec.Lifetime)
		}
		b.isReady.Store(true)
	})
}

// update changes something that the reconcile loop goes by.
func (b *box) update(change func()) {
	b.mu.Lock()
	change()
	b.mu.Unlock()
	b.shared.wake()
}

func (b *box) SetLifetime(lifetime time.Duration) error {
	if lifetime < 0 {
		return invalid("lifetime", fmt.Errorf("%v is negative", lifetime))
	}
	if err := b.Err(); err != nil {
		return err
	}
	var deadline time.Time
	if lifetime > 0 {
		deadline = time.Now().Add(lifetime)
	}
	if err := b.setDeadline(deadline); err != nil {
		return err
	}
	b.remarkSetting("lifetime", audit.Run{Limits: setOnly(map[string]any{"lifetime": lifetime})})
	return nil
}

// setDeadline looks for the sandbox's end under mu, so a deadline is either refused or seen by passDeadlineTo.
func (b *box) setDeadline(deadline time.Time) (err error) {
	b.update(func() {
		err = cmp.Or(context.Cause(b.lifetime), b.overdue)
		if err == nil {
			b.deadline, b.lastUsed = deadline, time.Now()
		}
	})
	return err
}

// passDeadlineTo gives the deadline of a sandbox that has just ended to the one that replaces it.
func (b *box) passDeadlineTo(next *box) {
	b.mu.Lock()
	deadline := b.deadline
	if errors.Is(b.overdue, errLifetime) { // it passed meanwhile, and b.deadline is that of the last save
		deadline = time.Now()
	}
	b.mu.Unlock()
	_ = next.setDeadline(deadline) // it is refused only if next is ending already
}

// use keeps the sandbox from being idle until done is called.
func (b *box) use() (done func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.calls++
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.calls, b.lastUsed = b.calls-1, time.Now()
	}
}

// touch is for a use that takes no time.
func (b *box) touch() { b.use()() }

// takesWork fails if the sandbox has ended, or is about to.
func (b *box) takesWork() error {
	if err := b.Err(); err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.overdue
}

func (b *box) reconcile(now time.Time) (next time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	isDue := func(at time.Time) bool { return !at.IsZero() && !now.Before(at) }
	var idleAt time.Time
	switch timeout := b.spec.IdleTimeout; {
	case timeout == 0:
	case b.calls > 0:
		idleAt = now.Add(timeout)
	default:
		idleAt = b.lastUsed.Add(timeout)
	}
	switch {
	case b.lifetime.Err() != nil, !b.isReady.Load():
	case b.overdue != nil && isDue(b.deadline):
		b.deadline = time.Time{}
		go b.finish(context.Background(), b.overdue) //nolint:errcheck // Close and an event report it
	case b.overdue != nil:
		return b.deadline
	case isDue(b.deadline), isDue(idleAt):
		cause := errIdle
		if isDue(b.deadline) {
			cause = errLifetime
		}
		b.beginExpiry(now, fmt.Errorf("%w: %w", ErrDead, cause))
		return b.deadline
	default:
		if isDue(b.nextSave) {
			b.nextSave = time.Time{}
			go b.saveVolumesAgain()
		}
		return earliest(earliest(b.deadline, idleAt), b.nextSave)
	}
	return time.Time{}
}

// beginExpiry needs the lock. Its deadline is for a save that the guest stalls.
func (b *box) beginExpiry(now time.Time, cause error) {
	b.deadline, b.overdue = now.Add(b.shared.cfg.SaveTimeout+b.shared.cfg.UnsavedGrace), cause
	go b.expire(cause)
}

// expire saves first and ends second. A sandbox that cannot be saved is held, so
// that its owner can take its files out, but not for as long as its guest likes.
func (b *box) expire(cause error) {
	if !b.hasLastingState() {
		b.end(cause)
		return
	}
	err := b.saveAndClose(context.Background(), cause)
	if b.lifetime.Err() != nil {
		return
	}
	b.update(func() { b.deadline, b.info.Held = time.Now().Add(b.shared.cfg.UnsavedGrace), true })
	b.publish()
	b.announce(EventHeld, fmt.Errorf("%w: %w", ErrNotSaved, err))
}
