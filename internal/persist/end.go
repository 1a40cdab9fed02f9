package persist

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
)

// ErrNotSavedInTime is a sandbox whose files are left for the next recovery, because its owner could not wait.
var ErrNotSavedInTime = fmt.Errorf("%w in time; the next Open will try again", errs.ErrNotSaved)

// Pause saves a named sandbox whole, but for paths that cannot be read or stored,
// and ends it with cause. If the save fails, the sandbox goes on.
func (s *Sandbox) Pause(ctx context.Context, cause error) error {
	return s.WhileFrozen(ctx, func() error {
		if err := s.newSaver().save(ctx, s.persistence(), nil); err != nil {
			return err
		}
		if err := lifecycle.AwaitCohort(ctx); err != nil { // a group ends only if all of it has been saved
			return err
		}
		s.shortfall = s.omittedBy(s.names())
		s.planToKeepRemains()
		s.EndSaved(cause)
		return nil
	})
}

// SaveAndEnd saves as much as it can of a sandbox that is stopping, and ends it with cause.
// If nothing could be saved, the sandbox is left frozen. mayOmitLargest is as in saveWhatCanBe.
func (s *Sandbox) SaveAndEnd(ctx context.Context, cause error, mayOmitLargest bool) error {
	return s.WhileFrozen(ctx, func() error {
		s.useReservedName(ctx)
		shortfall, err := s.newSaver().saveWhatCanBe(ctx, s.persistence(), mayOmitLargest)
		s.lastSaveErr = err
		if err != nil {
			return err
		}
		s.shortfall = shortfall
		s.EndSaved(cause)
		return nil
	})
}

// SaveVolumesWhole saves a frozen sandbox's volumes for its successor. It fails if that would lack any file.
func (s *Sandbox) SaveVolumesWhole(ctx context.Context) error {
	if err := s.newSaver().saveVolumes(ctx, nil); err != nil {
		return err
	}
	isNotVolume := func(name *heldName) bool { return name.Kind != catalog.Volume }
	return s.omittedBy(slices.DeleteFunc(s.names(), isNotVolume))
}

// EndSaved ends, with cause, a sandbox that has nothing left to lose, so that no salvage follows.
func (s *Sandbox) EndSaved(cause error) {
	s.markSaved()
	s.life.End(cause)
}

// markSaved tells the engine and the names that nothing more is to come from the sandbox.
func (s *Sandbox) markSaved() {
	s.isSaved = true
	if s.reasonToKeepRemains != nil {
		return // until endLease has noted the remains, only the writer marks and the journal keep them
	}
	for _, name := range s.names() {
		_ = name.ClearWriter(s.lease.ID) // a mark that stays only makes the name's next user look for more
	}
	_ = s.removeJournal() // it would only make the end slower
}

// NoteSalvage says that the sandbox has died, so that whoever wants one of its names waits for the
// salvage. Any goroutine may call it.
func (s *Sandbox) NoteSalvage() {
	if s.HasNames() {
		_ = recoveringNote.Write(s.lease, true) // without it, a name that is wanted meanwhile is merely in use
	}
}

// NoteLeaving says that the owner will not wait for the sandbox's save, so that the
// next Open waits for its lease. Any goroutine may call it.
func (s *Sandbox) NoteLeaving() {
	_ = leavingNote.Write(s.lease, true) // without it, a later Open or the names' next use saves the files
}

// Salvage follows the closing of the instance. It saves what the engine has left, if the sandbox ended
// unsaved, and ends the lease. If ctx ends first, it leaves the lease for the next recovery.
// The error says all that was not saved.
func (s *Sandbox) Salvage(ctx context.Context) error {
	if err := s.engine.ReclaimLease(ctx, s.lease); err != nil {
		return err
	}
	if !s.HasNames() {
		return errors.Join(s.shortfall, s.lease.Remove())
	}
	end := ending{cause: s.life.Err(), secrets: liveSecrets{s}}
	if !s.isSaved {
		s.shortfall, end.failure = s.salvageFiles(ctx, end.secrets)
		if isPostponed(ctx, end.failure) {
			s.lease.Abandon()
			if ctx.Err() != nil {
				return ErrNotSavedInTime
			}
			return errs.Wrap(errNotSavedYet, end.failure)
		}
		if err := s.engine.ReclaimLease(ctx, s.lease); err != nil {
			return err
		}
	}
	outcome, err := s.endLease(ctx, end)
	return errors.Join(s.shortfall, outcome, err)
}

// Abort is Salvage and Close for a sandbox whose engine did not start.
func (s *Sandbox) Abort(ctx context.Context) error {
	defer s.releaseAll()
	return s.engine.RemoveLease(ctx, s.lease)
}

// Close lets go of the names and the trees of a sandbox that has ended.
func (s *Sandbox) Close() error {
	outdated := s.outdatedTrees()
	s.releaseAll()
	if len(outdated) == 0 {
		return nil
	}
	ctx, cancel := engine.CleanupContext(context.Background())
	defer cancel()
	return s.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		var failures []error
		for _, ref := range outdated {
			failures = append(failures, t.Evict(ref))
		}
		return errors.Join(failures...)
	})
}

// outdatedTrees returns the lower trees that were a save which has since been
// replaced. Otherwise each resume would leave another unpacked copy of the files.
func (s *Sandbox) outdatedTrees() (outdated []objects.Ref) {
	hasMovedOn := s.name == nil || s.savedTrees != nil
	if s.origin.Source == OwnSave && hasMovedOn {
		outdated = append(outdated, s.base.Tree)
	}
	for _, m := range s.mounts {
		if m.isPrivate && m.lower.Tree != m.saved && (m.volume != nil || hasMovedOn) {
			outdated = append(outdated, m.lower.Tree)
		}
	}
	return slices.DeleteFunc(outdated, func(ref objects.Ref) bool {
		return ref.IsZero() || slices.Contains(s.savedTrees, ref)
	})
}

func (s *Sandbox) releaseAll() {
	for _, m := range slices.Concat(s.mounts, s.origin.resumed, s.origin.fresh) {
		m.release()
	}
	for _, copied := range s.copiedFromPool {
		copied.Close()
	}
	s.base.Close()
	s.memory.release()
	if s.image != nil {
		s.image.Close()
	}
	s.name.release()
	s.releaseReservedName()
}
