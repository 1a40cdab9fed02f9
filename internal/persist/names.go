package persist

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
)

// pollInterval is the pause between attempts to take a name.
const pollInterval = 5 * time.Millisecond

// A heldName is the sole right to a name. A sandbox and its successor share it during a rollback.
type heldName struct {
	*catalog.NameLock
	// sharers counts the holders beside the first.
	sharers atomic.Int32
}

// share adds a holder, who must release the lock too.
func (l *heldName) share() *heldName {
	l.sharers.Add(1)
	return l
}

// release may be called on nil.
func (l *heldName) release() {
	if l != nil && l.sharers.Add(-1) < 0 {
		l.Release()
	}
}

// subject names it in a sentence. It may be called on nil.
func (l *heldName) subject() string {
	if l == nil {
		return "the sandbox"
	}
	return fmt.Sprintf("%s %q", l.Kind, l.Name)
}

// HeldNames are locks that a new sandbox shares with their holder, and so need not take. The zero value has none.
type HeldNames struct {
	name    *heldName
	volumes map[string]*heldName
}

// lock takes a name. If its last holder died, what that sandbox left is saved first.
func (n *Namespace) lock(ctx context.Context, kind, name string) (*heldName, error) {
	claim, recovered, err := n.claimAfterRecovery(ctx, kind, name)
	if err != nil {
		return nil, err
	}
	if err := n.shareClaim(ctx, claim, false); err != nil {
		return nil, err
	}
	lock := &heldName{NameLock: claim}
	if err := n.bringUpToDate(ctx, lock, recovered); err != nil {
		lock.release()
		return nil, err
	}
	return lock, nil
}

// lockNew takes a sandbox's name that has never been saved.
func (n *Namespace) lockNew(ctx context.Context, name string) (*heldName, error) {
	lock, err := n.lock(ctx, catalog.Sandbox, name)
	if err != nil {
		return nil, err
	}
	_, err = lock.Head()
	if errors.Is(err, catalog.ErrNotFound) {
		return lock, nil
	}
	lock.release()
	if err != nil {
		return nil, err
	}
	return nil, fmt.Errorf("%w: sandbox %q; resume or remove it", errs.ErrExists, name)
}

// claimAfterRecovery claims a name once no dead sandbox has newer files for it. A name's writer is the sandbox that
// may have such files. It also returns the id of the last writer that it recovered or waited for, if any.
func (n *Namespace) claimAfterRecovery(
	ctx context.Context, kind, name string,
) (_ *catalog.NameLock, recovered string, _ error) {
	var deadline time.Time
	for {
		claim, err := n.Catalog.Take(kind, name)
		writer := n.Catalog.Writer(kind, name)
		hasNewWriter := writer != "" && writer != recovered
		if hasNewWriter && (err == nil || n.store.isEnding(writer)) {
			if err == nil {
				claim.Release()
			}
			err := n.store.recoverWriter(ctx, writer)
			if errors.Is(err, ErrUnowned) {
				return nil, "", fmt.Errorf("%w: %s %q", err, kind, name)
			}
			if err != nil {
				return nil, "", fmt.Errorf("the last owner of %s %q died: %w", kind, name, err)
			}
			recovered = writer
			deadline = time.Now().Add(n.store.opts.NameWait)
			continue
		}
		// Whoever ended the writer's lease is about to release the name.
		isAboutToBeFree := errors.Is(err, catalog.ErrInUse) && !hasNewWriter && time.Now().Before(deadline)
		if !isAboutToBeFree || ctx.Err() != nil {
			return claim, recovered, err
		}
		time.Sleep(pollInterval)
	}
}

// bringUpToDate gives a name that has just been taken the newest files there are, or else notes what it lacks.
func (n *Namespace) bringUpToDate(ctx context.Context, name *heldName, recovered string) error {
	if name.TookOver {
		if _, err := n.noteFallback(ctx, name, "the machine that had it stopped renewing its lease"); err != nil {
			return err
		}
	}
	if recovered != "" && n.Catalog.Writer(name.Kind, name.Name) == recovered {
		why := "sandbox " + recovered + " had it, and ended without a save"
		if recovered == catalog.UnknownWriter {
			why = "the record of the sandbox that last had it is damaged"
		}
		if _, err := n.noteFallback(ctx, name, why); err != nil {
			return err
		}
		if err := name.ClearWriter(recovered); err != nil {
			return err
		}
	}
	n.retryRemains(ctx, name)
	return ctx.Err()
}

// Remove deletes a sandbox's name or a volume that is not in use. kind is [catalog.Sandbox] or [catalog.Volume].
func (n *Namespace) Remove(ctx context.Context, kind, name string) error {
	if err := catalog.CheckName(name); err != nil {
		return errs.Invalid("name", err)
	}
	claim, err := n.Catalog.Take(kind, name) // what a dead owner left of it need not be saved first
	if err != nil {
		return err
	}
	if n.store.isWaiting(n.Catalog.Writer(kind, name)) {
		claim.Release()
		return fmt.Errorf("%w: %s %q", ErrUnowned, kind, name)
	}
	if err := n.shareClaim(ctx, claim, true); err != nil {
		return err
	}
	defer claim.Release()
	forgetErr := n.Catalog.Do(ctx, func(t *catalog.Tx) error { return t.Forget(ctx, claim) })
	remainsErr := n.dropFromRemains(ctx, kind, name)
	return errors.Join(forgetErr, remainsErr)
}
