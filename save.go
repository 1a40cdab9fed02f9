package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/cache"
	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/objects"
)

// saveWhatCanBe gives up the memory, and then the files with secrets, before it gives up the rest.
func (b *box) saveWhatCanBe(ctx context.Context, level Persistence) (shortfall, err error) {
	if err = b.save(ctx, level, nil); err != nil && level == Memory && ctx.Err() == nil {
		shortfall, level = fmt.Errorf("%w whole, but only its files: %w", ErrNotSaved, err), Filesystem
		err = b.save(ctx, level, nil)
	}
	var omit []string
	for {
		refusal, ok := errors.AsType[*secretError](err)
		if !ok || !slices.ContainsFunc(refusal.paths, func(path string) bool { return !slices.Contains(omit, path) }) {
			break
		}
		shortfall = errors.Join(shortfall, fmt.Errorf("%w whole, but without some files: %w", ErrNotSaved, err))
		omit = append(omit, refusal.paths...)
		err = b.save(ctx, level, omit)
	}
	if err != nil {
		_ = b.saveVolumes(ctx, omit) // they may not be at fault; err says that all is not well
	}
	return shortfall, err
}

// save gives a frozen sandbox's volumes, and its name if it has one, their new state.
func (b *box) save(ctx context.Context, level Persistence, omit []string) error {
	if b.name == nil {
		return b.saveVolumes(ctx, omit)
	}
	return b.reading(ctx, omit, func(r *reading) error {
		m, secrets, err := r.whole(ctx, level, false)
		if err == nil {
			err = r.recordVolumes(ctx)
		}
		if err != nil || b.hasEnded && r.isAsSaved() {
			return err
		}
		b.hasLostMemory = b.hasEnded
		return b.recordName(ctx, r.Tx, m, secrets)
	})
}

func (b *box) saveVolumes(ctx context.Context, omit []string) error {
	return b.reading(ctx, omit, func(r *reading) error { return r.recordVolumes(ctx) })
}

func (r *reading) recordVolumes(ctx context.Context) error {
	numbers := r.mountsWhere(func(m *mount) bool { return m.volume != nil })
	together := r.readLayers(ctx, numbers)
	if _, ok := errors.AsType[*secretError](together); ok {
		return together
	}
	var errs []error
	for _, n := range numbers { // one that fails does not hold back the others
		m, err := r.box.mounts[n-1], r.readLayers(ctx, []int{n})
		if err == nil {
			err = m.record(ctx, r.Tx, r.layers[n])
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("volume %s: %w", m.Volume, err))
		}
	}
	return errors.Join(errs...)
}

// record makes a tree the volume's.
func (m *mount) record(ctx context.Context, t *catalog.Tx, current objects.Ref) error {
	if current == m.saved {
		return nil
	}
	s, err := t.RecordLoose(catalog.Manifest{Kind: Directory, Root: current, Parent: m.parent}, nil)
	if err == nil {
		err = t.Advance(ctx, m.volume.Claim, s, nil)
	}
	if err == nil {
		m.saved = current
	}
	return err
}

func (b *box) saveVolumesAgain() {
	err := b.inTurn(context.Background(), Directory, func(ctx context.Context) error {
		return b.whileFrozen(ctx, func() error { return b.saveVolumes(ctx, nil) })
	})
	if b.lifetime.Err() == nil {
		b.announce(EventVolumesSaved, err)
		b.update(func() { b.nextSave = time.Now().Add(b.shared.cfg.VolumeInterval) })
	}
}

// recordStart gives a name its first state, so that it can be resumed even if it is never saved.
func (b *box) recordStart(ctx context.Context, o origin) error {
	m := b.describe(min(b.info.Persistence, Filesystem), o.from.Root)
	for i, mount := range b.mounts {
		current := mount.lower.Tree
		if i < len(o.held) {
			current = o.from.Mounts[i].Tree
		}
		if mount.volume == nil {
			m.Mounts = append(m.Mounts, mount.describe(current))
		}
	}
	return b.manager().space.catalog.Do(ctx, func(t *catalog.Tx) error { return b.recordName(ctx, t, m, nil) })
}

func (b *box) recordName(ctx context.Context, t *catalog.Tx, m catalog.Manifest, secrets *catalog.Secrets) error {
	kept, err := b.settings()
	if err != nil {
		return err
	}
	m.Parent = b.parent
	s, err := t.RecordLoose(m, secrets)
	if err == nil {
		b.keepImage(ctx, t, s)
		err = t.Advance(ctx, b.name.Claim, s, kept)
	}
	if err == nil {
		b.saved, b.hasSaved = s.Trees(), true
	}
	return err
}

// keepImage keeps a snapshot's image in the cache for as long as the snapshot exists.
func (b *box) keepImage(ctx context.Context, t *catalog.Tx, s catalog.Snapshot) {
	if s.Kind == Directory {
		return
	}
	if err := cache.Share(ctx, b.lease.Dirs, t.Witness(s.ID)); err != nil {
		b.shared.cfg.Logger.Warn("cannot keep a snapshot's image in the cache", "snapshot", s.ID, "error", err)
	}
}

// releaseState lets go of all that the sandbox had from the store, once it has ended.
func (b *box) releaseState() error {
	// A save that has been replaced would otherwise leave a copy of its files at each resume.
	var outdated []objects.Ref
	if b.isBasePrivate && (b.name == nil || b.hasSaved) {
		outdated = append(outdated, b.base.Tree)
	}
	for _, m := range b.mounts {
		if m.isPrivate && m.lower.Tree != m.saved && (m.volume != nil || b.name == nil || b.hasSaved) {
			outdated = append(outdated, m.lower.Tree)
		}
		m.release()
	}
	for _, kept := range append(b.borrowed, b.base) {
		kept.Close()
	}
	b.memory.release()
	b.name.release()
	if outdated = slices.DeleteFunc(outdated, func(ref objects.Ref) bool { return ref.IsZero() || slices.Contains(b.saved, ref) }); len(outdated) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), reclaimTimeout)
	defer cancel()
	return b.manager().space.catalog.Do(ctx, func(t *catalog.Tx) (err error) {
		for _, ref := range outdated {
			err = errors.Join(err, t.Evict(ref))
		}
		return err
	})
}
