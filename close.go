package sandbox

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/persist"
)

// A sandbox ends in two steps. Whatever has a reason to end it saves it, if it can, and calls life.End.
// Its supervise goroutine then stops the guest, salvages what was not saved, and frees everything.

func (s *sandbox) Pause(ctx context.Context) (err error) {
	ctx, end := s.begin(ctx, "pause")
	defer end(&err)
	if err := s.checkPersistent(); err != nil {
		return err
	}
	err = s.exclusive(ctx, lifecycle.Save, Directory, func(ctx context.Context) error {
		if err := s.checkPersistent(); err != nil { // SetPersistence may have come first
			return err
		}
		return s.persist.Pause(ctx, errPaused)
	})
	if err != nil {
		return fmt.Errorf("pause: %w", err)
	}
	return s.life.Wait()
}

func (s *sandbox) checkPersistent() error {
	if s.description.Get().Settings.Persistence == Ephemeral {
		return errs.Invalidf("pause", "the sandbox is ephemeral; create it with a Spec.Persistence")
	}
	return nil
}

func (s *sandbox) Close() (err error) {
	if s.life.HasEnded() {
		return s.life.Wait()
	}
	ctx, end := s.begin(context.Background(), "close")
	defer end(&err)
	return s.saveAndRelease(ctx, errSandboxClosed)
}

// saveAndRelease saves as much as can be of what is to last, ends the sandbox with
// cause whatever the guest does, and waits. If ctx ends, it leaves the files to the next Open.
func (s *sandbox) saveAndRelease(ctx context.Context, cause error) error {
	if errors.Is(cause, ErrClosed) {
		s.persist.DropReservedName()
	}
	if !s.persist.HasNames() {
		return s.discard(cause)
	}
	defer context.AfterFunc(ctx, s.postponeSalvage)()
	saving, cancel := lifecycle.SaveContext(ctx, s.core.cfg.SaveTimeout)
	defer cancel()
	// Not every step of a save can be cancelled, but each ends with the guest.
	defer context.AfterFunc(saving, func() { s.life.End(cause) })()

	_ = s.saveLast(saving, cause, true) // after a failure the release salvages what is left, and reports
	if ctx.Err() != nil {
		s.postponeSalvage() // before the release can begin
	}
	return s.discard(cause)
}

// saveLast cuts the sandbox off, saves it, and ends it with cause. If nothing could be saved, the sandbox is left
// stopping. With mayOmitLargest the save gives up files that make it too large.
func (s *sandbox) saveLast(ctx context.Context, cause error, mayOmitLargest bool) error {
	s.life.Stop(cause)
	s.gate.Disconnect()
	s.persist.RefreshTerms()
	return s.exclusive(ctx, lifecycle.Save, Directory, func(ctx context.Context) error {
		return s.persist.SaveAndEnd(ctx, cause, mayOmitLargest)
	})
}

// saveOrHold ends a sandbox that has timed out. One that cannot be saved is held for a
// while, so that its owner can choose which files to take out. So no file is given up for its size.
func (s *sandbox) saveOrHold(cause error) {
	if !s.persist.HasNames() {
		s.life.End(cause)
		return
	}
	err := s.saveLast(context.Background(), cause, false)
	if s.life.Hold() {
		s.persist.Publish()
		s.emit(EventHeld, errs.Wrap(ErrNotSaved, err))
	}
}

// discard ends the sandbox without a save, and waits for its release.
func (s *sandbox) discard(cause error) error {
	s.life.End(cause)
	return s.life.Wait()
}

// endWithoutWaiting ends the sandbox for a manager that cannot wait. It fails if files are left for the next Open to
// save.
func (s *sandbox) endWithoutWaiting() (err error) {
	s.persist.DropReservedName()
	if s.persist.HasNames() {
		s.persist.NoteLeaving()
		err = fmt.Errorf("sandbox %s: %w", s.description.Get().ID, persist.ErrNotSavedInTime)
	}
	s.postponeSalvage()
	s.life.End(errSandboxClosed)
	return err
}

// supervise runs for the whole life of a sandbox. It waits for the sandbox to end, and releases it.
func (s *sandbox) supervise() {
	logFailed := s.gate.LogFailed()
	for !s.life.HasEnded() {
		select {
		case <-s.life.Context().Done():
		case <-s.instance.Done():
			s.life.End(s.instance.Err())
		case <-logFailed:
			logFailed = nil
			s.life.TimeOut(errs.Wrap(ErrDead, s.gate.LogErr())) // nothing may happen unrecorded, but files are saved
		}
	}
	cause := s.life.Err()
	err := s.release(cause)
	if errors.Is(cause, ErrClosed) {
		s.emit(EventEnded, err)
	} else {
		s.emit(EventEnded, errors.Join(cause, err))
	}

	s.stopListening(err)
	s.core.removeSandbox(s)
	s.life.Release(err)
}

// release frees all that a sandbox had, which has ended with cause. Every step runs, whichever fail.
func (s *sandbox) release(cause error) error {
	if errors.Is(cause, ErrDetached) {
		return s.leave(cause)
	}
	defer s.share.Release()
	defer s.postponeSalvage()
	if errors.Is(cause, ErrDead) {
		s.persist.NoteSalvage()
	}
	stopErr := s.instance.Close()
	s.gate.CloseGateway()
	// An operation in progress fails now that the guest has gone, and gives up the lock.
	return s.life.ExclusiveInAnyState(func() error {
		endErr := s.salvageAndCloseLog(cause)
		namesErr := s.persist.Close() // last, since a resume of the name goes on with the log
		return errors.Join(stopErr, endErr, namesErr)
	})
}

// salvageAndCloseLog saves what is left of a sandbox's files, removes its lease, and closes its log.
func (s *sandbox) salvageAndCloseLog(cause error) error {
	closeLog := sync.OnceValue(func() error { return s.gate.CloseLog(cause) })
	if !s.persist.HasNames() {
		// With nothing to save there is nothing more to record, so both steps can wait for the disk at once.
		go closeLog() //nolint:errcheck // the call below gets the result
	}
	salvageErr := s.persist.Salvage(s.salvaging)
	return errors.Join(salvageErr, closeLog())
}

// awaitRelease waits for a sandbox that is ending. It fails if the sandbox is held instead.
func (s *sandbox) awaitRelease(ctx context.Context) error {
	ticker := time.NewTicker(20 * time.Millisecond)
	defer ticker.Stop()
	for s.life.State() != lifecycle.Held {
		select {
		case <-s.life.Released():
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
		}
	}
	return fmt.Errorf("%w, and the sandbox is held", ErrNotSaved)
}
