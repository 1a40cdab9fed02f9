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

// A reservedName is held by an ephemeral sandbox that has a workspace, or that is to keep its files. It has no save
// and is not listed, but it gives the sandbox a journal, so that the engine leaves the files behind. If the sandbox
// is closed, the reserved name is released unused. At any other end it becomes the sandbox's name, and is saved to.
type reservedName struct {
	// lock is nil if the sandbox has no reserved name, or has begun to use it.
	lock *heldName
	// level is how much is saved under the name.
	level provider.Persistence
	// isForClose has it used even if the sandbox is closed. Otherwise a Close sets isUnwanted.
	isForClose, isUnwanted bool
}

// maxKeptNames bounds the names in a namespace that have [description.KeptLabel].
const maxKeptNames = 100

func reservedNameOf(sandboxID string) string { return fmt.Sprintf("kept-%.10s", sandboxID) }

// wantedReserved returns the reserved name if the files would be saved under it, or else nil.
func (l *layerSet) wantedReserved() *heldName {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.wantedReservedLocked()
}

func (l *layerSet) wantedReservedLocked() *heldName {
	if l.name != nil || l.reserved.isUnwanted {
		return nil
	}
	return l.reserved.lock
}

// KeepAtClose has the reserved name used even if the sandbox is closed. Any goroutine may call it.
func (s *Sandbox) KeepAtClose() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reserved.isForClose = true
}

// Keep gives an ephemeral sandbox a reserved name. Each call adds to the earlier ones.
func (s *Sandbox) Keep(level provider.Persistence) error {
	if s.name != nil {
		return nil
	}
	if err := s.reserveName(level); err != nil {
		return err
	}
	return s.sync()
}

// Kept reports whether the sandbox has been saved under its reserved name, and what Keep had
// asked for. Any goroutine may call it.
func (s *Sandbox) Kept() (wasKept bool, level provider.Persistence, atClose bool) {
	wasKept = s.description.Get().Name == reservedNameOf(s.lease.ID)
	s.mu.Lock()
	defer s.mu.Unlock()
	return wasKept, s.reserved.level, s.reserved.isForClose
}

// reserveName claims the name on this machine alone, even where names are shared.
func (s *Sandbox) reserveName(level provider.Persistence) error {
	lock := s.reserved.lock
	if lock == nil {
		claim, err := s.space.Catalog.Take(catalog.Sandbox, reservedNameOf(s.lease.ID))
		if err != nil {
			return fmt.Errorf("reserve a name for the sandbox's files: %w", err)
		}
		lock = &heldName{NameLock: claim}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reserved.lock = lock
	s.reserved.level = max(s.reserved.level, level)
	return nil
}

// reserveNameIfWanted gives a reserved name to an ephemeral sandbox that has a workspace or was created to keep its
// files.
func (s *Sandbox) reserveNameIfWanted() {
	if s.name != nil || s.reserved.lock != nil || s.life.LastLiveState() == lifecycle.Pooled {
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
	if err := s.reserveName(level); err != nil {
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

// DropReservedName gives up the reserved name of a sandbox that its caller is closing, unless KeepAtClose
// was called or the sandbox is ending for another cause already. Any goroutine may call it.
func (s *Sandbox) DropReservedName() {
	if s.life.Check(lifecycle.Work) != nil {
		return
	}
	s.mu.Lock()
	s.reserved.isUnwanted = !s.reserved.isForClose
	s.mu.Unlock()
	if !s.HasNames() {
		_ = journalNote.Remove(s.lease) // it would only make the end slower
	}
}

// useReservedName makes the reserved name the sandbox's own, if it is wanted, just before the last save.
func (l *layerSet) useReservedName(ctx context.Context) {
	name := l.wantedReserved()
	if name == nil {
		return
	}
	l.setName(name, max(l.reserved.level, provider.Directory))
	l.mu.Lock()
	l.reserved.lock = nil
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

// releaseReservedName lets go of a reserved name that was not used, once the sandbox has ended.
func (s *Sandbox) releaseReservedName() {
	lock := s.reserved.lock
	if lock == nil {
		return
	}
	// If the salvage never ran, the writer mark must stay, so that the next recovery saves the files.
	if s.isSaved || s.wantedReserved() == nil {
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
