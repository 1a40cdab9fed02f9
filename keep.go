package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/store/catalog"
)

// An ephemeral sandbox that has a workspace, or that Keep was called on, holds a spare name.
// The spare name has no save and is not listed. It gives the sandbox a journal, so that its
// engine leaves the files behind. If the sandbox is closed, the spare name is released
// unused. At any other end it becomes the sandbox's name, and the files are saved under it.

// KeptLabel marks a name under which an ephemeral sandbox's files were kept: see [Sandbox.Keep].
// Its value is "true". Such a name is deleted after the snapshots' retention, unless it is resumed.
const KeptLabel = "sandbox.kept"

// KeepOptions say what [Sandbox.Keep] keeps, and when.
type KeepOptions struct {
	// Filesystem keeps every file, and not only the workspace and the other mounts, if the
	// engine can. With [Spec.KeepFiles] every engine can.
	Filesystem bool
	// AtClose keeps the files even if the sandbox is closed.
	AtClose bool

	_ [0]func() // so that it can gain fields of any type
}

// keeping is an ephemeral sandbox's spare name, and what is to be saved under it.
type keeping struct {
	// spare and keepLevel change only under both box.mu and the turn.
	spare     *nameLock
	keepLevel Persistence
	// keepAtClose is [KeepOptions.AtClose]. Without it, Close sets spareIsUnwanted.
	keepAtClose, spareIsUnwanted atomic.Bool
}

func spareName(sandboxID string) string { return fmt.Sprintf("kept-%.10s", sandboxID) }

func (b *box) Keep(ctx context.Context, opts KeepOptions) error {
	level := Directory
	if opts.Filesystem && !b.instance.Info().VolatileRoot {
		level = Filesystem
	}
	if opts.AtClose {
		b.keepAtClose.Store(true)
	}
	return b.inTurn(ctx, level, func(context.Context) error {
		if b.name != nil {
			return nil
		}
		if err := b.takeSpare(level); err != nil {
			return err
		}
		return b.prepareSalvage()
	})
}

// takeSpare needs the turn. The name is this machine's alone, even where names are shared.
func (b *box) takeSpare(level Persistence) error {
	spare := b.spare
	if spare == nil {
		claim, err := b.manager().space.catalog.Take(catalog.Sandbox, spareName(b.info.ID))
		if err != nil {
			return fmt.Errorf("reserve a name for the sandbox's files: %w", err)
		}
		spare = &nameLock{Claim: claim}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.spare, b.keepLevel = spare, max(b.keepLevel, level)
	return nil
}

// takeSpareForWorkspace gives a spare name to an ephemeral sandbox that has a workspace or
// [Spec.KeepFiles]. It needs the turn.
func (b *box) takeSpareForWorkspace() {
	if b.name != nil || b.spare != nil || b.isPooled.Load() {
		return
	}
	level := Directory
	if b.spec.KeepFiles {
		level = min(Filesystem, b.info.Capabilities.Persistence)
	} else if !b.hasWorkspace() {
		return
	}
	if level == Ephemeral {
		return // the engine keeps nothing
	}
	if err := b.takeSpare(level); err != nil {
		b.shared.cfg.Logger.Warn("cannot prepare for a crash", "id", b.info.ID, "error", err)
	}
}

// hasWorkspace is false of a workspace that is a volume, which is saved anyway. It needs the turn.
func (b *box) hasWorkspace() bool {
	if !slices.ContainsFunc(b.mounts, func(m *mount) bool { return m.isWorkspace() && m.volume == nil }) {
		return false
	}
	ctx, cancel := b.saveContext(b.lifetime)
	defer cancel()
	_, err := b.Workspace(ctx)
	return !errors.Is(err, ErrNotFound) // then the snapshot that is mounted there is not of a checkout
}

// wantedSpare returns the spare name if the files would be saved under it, or else nil.
// It needs the lock or the turn.
func (b *box) wantedSpare() *nameLock {
	if b.name != nil || b.spareIsUnwanted.Load() {
		return nil
	}
	return b.spare
}

// forgoSpare is called when the sandbox is about to end for cause. A sandbox that is closed keeps nothing.
func (b *box) forgoSpare(cause error) {
	if !errors.Is(cause, ErrClosed) || b.keepAtClose.Load() || b.takesWork() != nil {
		return
	}
	b.spareIsUnwanted.Store(true)
	if !b.hasLastingState() {
		_ = journalNote.Remove(b.lease) // it would only make the end slower
	}
}

// useSpare makes the spare name the sandbox's own, just before its last save. It needs the turn.
func (b *box) useSpare(ctx context.Context) {
	name := b.wantedSpare()
	if name == nil {
		return
	}
	b.mu.Lock()
	b.spare = nil
	b.spec.Labels = merged(b.spec.Labels, map[string]string{KeptLabel: "true"})
	b.info.Labels = b.spec.Labels
	b.mu.Unlock()
	b.setName(name, max(b.keepLevel, Directory))

	// With a first save the name is listed, and so are its remains, even if the last save fails.
	if _, err := name.Head(); errors.Is(err, ErrNotFound) {
		var start origin
		start.from.Root = b.base.Tree
		if err := b.recordStart(ctx, start); err != nil {
			b.shared.cfg.Logger.WarnContext(ctx, "cannot list a kept sandbox", "name", name.Name, "error", err)
		}
	}
	if !b.shared.mayApply(snapshotAge) {
		return
	}
	if err := b.manager().removeOldKept(ctx); err != nil {
		b.shared.cfg.Logger.WarnContext(ctx, "cannot remove old kept sandboxes", "error", err)
	}
}

// withKeptName adds to a dead owner's listing the name that useSpare has given its sandbox.
func (b *box) withKeptName(listed Listing) Listing {
	if listed.Name == "" && b.name != nil {
		listed.Name, listed.Persistence = b.name.Name, b.info.Persistence
		listed.Labels = merged(listed.Labels, map[string]string{KeptLabel: "true"})
	}
	return listed
}

// releaseSpare lets go of a spare name that was not used, once the sandbox has ended.
func (b *box) releaseSpare() {
	if b.spare == nil {
		return
	}
	// Otherwise the release failed before the salvage, and the mark has the next recovery save the files.
	if b.isSaved || b.wantedSpare() == nil {
		_ = b.spare.ClearWriter(b.lease.ID) // a name without a save has nothing to mislead about
	}
	b.spare.release()
}
