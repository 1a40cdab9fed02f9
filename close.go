package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandbox/sandbox/internal/store/state"
)

func (b *box) Pause(ctx context.Context) (err error) {
	ctx, done := b.begin(ctx, "pause")
	defer done(&err)
	ephemeral := invalid("pause", errors.New("the sandbox is ephemeral; create it with a Persistence"))
	if b.Info().Persistence == Ephemeral {
		return ephemeral
	}
	err = b.saveAndEnd(ctx, errPaused, func(ctx context.Context) error {
		if b.name == nil { // it has just been made so
			return ephemeral
		}
		if err := b.save(ctx, b.info.Persistence, nil); err != nil {
			return err
		}
		b.shortfall = b.omitted()
		b.planToKeepRemains()
		return nil
	})
	if err != nil {
		return fmt.Errorf("pause: %w", err)
	}
	<-b.released
	return b.releaseErr
}

// saveAndEnd leaves the sandbox alive if save fails.
func (b *box) saveAndEnd(ctx context.Context, cause error, save func(context.Context) error) error {
	return b.inTurn(ctx, Directory, func(ctx context.Context) error {
		return b.whileFrozen(ctx, func() error {
			err := save(ctx)
			if err == nil {
				b.endSaved(cause)
			}
			return err
		})
	})
}

// endSaved ends, in its turn, a sandbox that has nothing left to lose.
func (b *box) endSaved(cause error) {
	b.cancelSalvage()
	b.end(cause)
}

func (b *box) Close() (err error) {
	if b.lifetime.Err() != nil {
		return b.discard(errSandboxClosed)
	}
	ctx, done := b.begin(context.Background(), "close")
	defer done(&err)
	return b.finish(ctx, errSandboxClosed)
}

// finish ends the sandbox, and first saves as much as can be of what is to last.
func (b *box) finish(ctx context.Context, cause error) error {
	b.forgoSpare(cause)
	if b.hasLastingState() {
		defer context.AfterFunc(ctx, b.hurry)()
		// Not every step of a save can be cancelled, but each ends with the guest.
		saving, cancel := b.saveContext(ctx)
		defer cancel()
		defer context.AfterFunc(saving, func() { b.end(cause) })()
		_ = b.saveAtEnd(saving, cause, true) // the release tries what is left, and reports
		if ctx.Err() != nil {
			b.hurry() // before the release can begin
		}
	}
	return b.discard(cause)
}

// saveAndClose leaves the sandbox cut off and frozen if nothing could be saved.
// It leaves out no file for its size, since the sandbox can be held for its owner to choose.
func (b *box) saveAndClose(ctx context.Context, cause error) error {
	return b.saveAtEnd(ctx, cause, false)
}

func (b *box) saveAtEnd(ctx context.Context, cause error, mayOmitLargest bool) error {
	b.update(func() { b.overdue = cmp.Or(b.overdue, cause) })
	b.cutOff()
	return b.saveAndEnd(ctx, cause, func(ctx context.Context) error {
		b.useSpare(ctx)
		shortfall, err := b.saveWhatCanBe(ctx, b.info.Persistence, mayOmitLargest)
		if b.saveErr = err; err == nil {
			b.shortfall = shortfall
		}
		return err
	})
}

// discard ends the sandbox without saving, and waits.
func (b *box) discard(cause error) error {
	b.end(cause)
	<-b.released
	return b.releaseErr
}

func (b *box) destroy(cause error) { b.end(fmt.Errorf("%w: %w", ErrDead, cause)) }

func (b *box) hasLastingState() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.names()) > 0
}

// supervise waits for the first reason to end the sandbox, and releases it.
func (b *box) supervise() {
	for logFailed := b.logFailed(); b.lifetime.Err() == nil; {
		select {
		case <-b.lifetime.Done():
		case <-b.instance.Done():
			b.end(b.instance.Err())
		case <-logFailed:
			logFailed = nil
			b.stopUnrecorded()
		}
	}
	if errors.Is(b.Err(), ErrDead) && b.hasLastingState() {
		_ = recoveringNote.Write(b.lease, true) // without it, a name that is wanted meanwhile is merely in use
	}
	stopErr := errors.Join(b.instance.Close(), b.closeEgress())
	b.turn <- struct{}{} // whatever has it ends with the guest
	b.releaseErr = errors.Join(stopErr, b.releaseLease(), b.closeLog(b.Err()), b.releaseState())
	b.endTurn()
	b.hurry()
	b.share.Release()
	if cause := b.Err(); errors.Is(cause, ErrClosed) {
		b.announce(EventEnded, b.releaseErr)
	} else {
		b.announce(EventEnded, errors.Join(cause, b.releaseErr))
	}
	b.shared.forget(b)
	close(b.released)
}

// releaseLease first saves what the engine has left, if the sandbox ended unsaved.
func (b *box) releaseLease() error {
	if err := reclaim(b.lifetime, b.engine, b.lease); err != nil {
		return err
	}
	if !b.hasLastingState() {
		return errors.Join(b.shortfall, b.lease.Remove())
	}
	var failure error
	if !b.isSaved {
		b.shortfall, failure = b.salvage(b.patience)
		if mustWait(b.patience, failure) {
			b.lease.Abandon()
			if b.patience.Err() != nil {
				return errNotSavedInTime
			}
			return fmt.Errorf("%w yet, and will be tried again: %w", ErrNotSaved, failure)
		}
		if err := reclaim(b.lifetime, b.engine, b.lease); err != nil {
			return err
		}
	}
	outcome, err := b.endLease(b.lifetime, failure, b.Err(), nil)
	return errors.Join(b.shortfall, outcome, err)
}

var errNotSavedInTime = fmt.Errorf("%w in time; the next Open will try again", ErrNotSaved)

// reclaimTimeout leaves an engine time to write out a guest's files.
const reclaimTimeout = 2 * time.Minute

// reclaim abandons the lease if it fails, for a later attempt. It works even if ctx has ended.
func reclaim(ctx context.Context, e *engine, lease *state.Lease) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reclaimTimeout)
	defer cancel()
	if err := e.Reclaim(ctx, lease.Dirs); err != nil {
		lease.Abandon()
		return fmt.Errorf("reclaim sandbox %s: %w", lease.ID, err)
	}
	return nil
}

// release frees all that a lease stands for.
func release(ctx context.Context, e *engine, lease *state.Lease) error {
	if err := reclaim(ctx, e, lease); err != nil {
		return err
	}
	return lease.Remove()
}
