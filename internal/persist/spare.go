package persist

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/provider"
)

// A spareName is held by an ephemeral sandbox that has a workspace, or that is to keep its files. It has no save
// and is not listed, but it gives the sandbox a journal, so that the engine leaves the files behind. If the sandbox
// is closed, the spare name is released unused. At any other end it becomes the sandbox's name, and is saved to.
type spareName struct {
	// lock is nil if the sandbox has no spare name, or has begun to use it.
	lock *nameLock
	// level is how much is saved under the name.
	level provider.Persistence
	// isForClose has it used even if the sandbox is closed. Otherwise a Close sets isUnwanted.
	isForClose, isUnwanted bool
}

// maxKeptNames bounds the names in a namespace that have [description.KeptLabel].
const maxKeptNames = 100

func spareNameOf(sandboxID string) string { return fmt.Sprintf("kept-%.10s", sandboxID) }

// wantedSpare returns the spare name if the files would be saved under it, or else nil.
func (l *layerSet) wantedSpare() *nameLock {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.wantedSpareLocked()
}

func (l *layerSet) wantedSpareLocked() *nameLock {
	if l.name != nil || l.spare.isUnwanted {
		return nil
	}
	return l.spare.lock
}

// Keep gives an ephemeral sandbox a spare name. Each call adds to the earlier ones.
func (s *Sandbox) Keep(level provider.Persistence, atClose bool) error {
	s.mu.Lock()
	s.spare.isForClose = s.spare.isForClose || atClose
	s.mu.Unlock()
	if s.name != nil {
		return nil
	}
	if err := s.takeSpare(level); err != nil {
		return err
	}
	return s.sync()
}

// Kept reports whether the sandbox has been saved under its spare name, and what Keep had
// asked for. Any goroutine may call it.
func (s *Sandbox) Kept() (wasKept bool, level provider.Persistence, atClose bool) {
	wasKept = s.description.Get().Name == spareNameOf(s.lease.ID)
	s.mu.Lock()
	defer s.mu.Unlock()
	return wasKept, s.spare.level, s.spare.isForClose
}

// takeSpare claims the name on this machine alone, even where names are shared.
func (s *Sandbox) takeSpare(level provider.Persistence) error {
	lock := s.spare.lock
	if lock == nil {
		claim, err := s.space.Catalog.Take(catalog.Sandbox, spareNameOf(s.lease.ID))
		if err != nil {
			return fmt.Errorf("reserve a name for the sandbox's files: %w", err)
		}
		lock = &nameLock{Claim: claim}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.spare.lock = lock
	s.spare.level = max(s.spare.level, level)
	return nil
}

// takeSpareIfWanted gives a spare name to an ephemeral sandbox that has a workspace or was created to keep its files.
func (s *Sandbox) takeSpareIfWanted() {
	if s.name != nil || s.spare.lock != nil || s.life.LastLiveState() == lifecycle.Pooled {
		return
	}
	level := provider.Ephemeral
	if d := s.description.Get(); d.KeepFiles {
		level = min(provider.Filesystem, d.Actual.Capabilities.Persistence)
	} else if s.hasUnsavedWorkspace() {
		level = provider.Directory
	}
	if level == provider.Ephemeral {
		return
	}
	if err := s.takeSpare(level); err != nil {
		s.options().Logger.Warn("cannot prepare for a crash", "id", s.lease.ID, "error", err)
	}
}

// hasUnsavedWorkspace is false of a workspace that is a volume, which is saved anyway.
func (s *Sandbox) hasUnsavedWorkspace() bool {
	if !slices.ContainsFunc(s.mounts, func(m *mount) bool { return m.MayBeWorkspace() && m.volume == nil }) {
		return false
	}
	ctx, cancel := lifecycle.SaveContext(s.life.Context(), s.options().SaveTimeout)
	defer cancel()
	_, err := s.space.FindWorkspace(ctx, s.description.Get().Settings.Mounts)
	return !errors.Is(err, catalog.ErrNotFound) // which says that the mounted snapshot is not of a checkout
}

// NoteClose says that the caller is closing the sandbox, which then keeps nothing under
// its spare name, unless it is ending for another cause already. Any goroutine may call it.
func (s *Sandbox) NoteClose() {
	if s.life.Check(lifecycle.Work) != nil {
		return
	}
	s.mu.Lock()
	s.spare.isUnwanted = !s.spare.isForClose
	s.mu.Unlock()
	if !s.HasNames() {
		_ = journalNote.Remove(s.lease) // it would only make the end slower
	}
}

// useSpare makes the spare name the sandbox's own, if it is wanted, just before the last save.
func (l *layerSet) useSpare(ctx context.Context) {
	name := l.wantedSpare()
	if name == nil {
		return
	}
	l.setName(name, max(l.spare.level, provider.Directory))
	l.mu.Lock()
	l.spare.lock = nil
	l.mu.Unlock()
	l.description.Update(func(d *description.Sandbox) {
		d.Settings.Labels = description.Merged(d.Settings.Labels, map[string]string{description.KeptLabel: "true"})
	})

	// With a first save the name is listed, and so are its remains, even if the last save fails.
	logger := l.options().Logger
	if _, err := name.Head(); errors.Is(err, catalog.ErrNotFound) {
		if err := l.recordStart(ctx, l.base.Tree, nil); err != nil {
			logger.WarnContext(ctx, "cannot list a kept sandbox", "name", name.Name, "error", err)
		}
	}
	if !l.space.store.MayApply(SnapshotAge) {
		return
	}
	if err := l.space.RemoveOldKept(ctx); err != nil {
		logger.WarnContext(ctx, "cannot remove old kept sandboxes", "error", err)
	}
}

// releaseSpare lets go of a spare name that was not used, once the sandbox has ended.
func (s *Sandbox) releaseSpare() {
	lock := s.spare.lock
	if lock == nil {
		return
	}
	// Otherwise the release failed before the salvage, and the mark has the next recovery save the files.
	if s.isSaved || s.wantedSpare() == nil {
		_ = lock.ClearWriter(s.lease.ID) // a name without a save has nothing to mislead about
	}
	lock.release()
}

// RemoveOldKept deletes the kept names that are past the snapshots' retention, and the oldest beyond maxKeptNames.
func (n *Namespace) RemoveOldKept(ctx context.Context) error {
	kept, err := n.List(ctx, map[string]string{description.KeptLabel: "true"})
	if err != nil {
		return err
	}
	kept = slices.DeleteFunc(kept, func(l description.Listing) bool { return l.State != description.Paused })
	var failures []error
	for i, l := range kept { // oldest first
		if len(kept)-i <= maxKeptNames && time.Since(l.Since) < n.store.opts.Retention.SnapshotAge() {
			break
		}
		err := n.Remove(ctx, catalog.Sandbox, l.Name)
		if !errors.Is(err, catalog.ErrInUse) && !errors.Is(err, catalog.ErrNotFound) {
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}
