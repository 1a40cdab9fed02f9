package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
)

// saveWhatCanBe is for a sandbox that ends. It gives up the memory, then the files with secrets, and
// then, if mayOmitLargest, the files that make a snapshot too large, before it gives up the rest.
func (b *box) saveWhatCanBe(ctx context.Context, level Persistence, mayOmitLargest bool) (shortfall, err error) {
	err = b.save(ctx, level, nil)
	if err != nil && level == Memory && ctx.Err() == nil {
		shortfall, level = fmt.Errorf("%w whole, but only its files: %w", ErrNotSaved, err), Filesystem
		err = b.save(ctx, level, nil)
	}
	omit := omissions{}
	for err != nil && ctx.Err() == nil {
		mayFit := omit.addSecrets(err) || mayOmitLargest && b.omitLargest(ctx, level, omit, err)
		if !mayFit {
			break
		}
		err = b.save(ctx, level, omit)
	}
	if err != nil {
		if len(omit) == 0 {
			omit = nil
		}
		_ = b.saveVolumes(ctx, omit) // they may not be at fault; err says that all is not well
		return nil, err
	}
	b.planToKeepRemains()
	return errors.Join(shortfall, b.omitted()), nil
}

// addSecrets adds the paths that a save was refused for, and reports whether any is new.
func (o omissions) addSecrets(err error) bool {
	refusal, ok := errors.AsType[*secretError](err)
	if !ok {
		return false
	}
	before := len(o)
	for _, path := range refusal.paths {
		o[path] = ErrSecret
	}
	return len(o) > before
}

// planToKeepRemains follows a sandbox's last save, in case that left out files which can still be had.
func (b *box) planToKeepRemains() {
	if slices.ContainsFunc(b.names(), func(name *nameLock) bool { return b.lastSaves[name].isRetrievable }) {
		b.reasonToKeepRemains = b.omitted()
	}
}

// save gives a frozen sandbox's volumes, and its name if it has one, their new state.
// A path that cannot be read or stored is left out: see box.omitted.
func (b *box) save(ctx context.Context, level Persistence, omit omissions) error {
	if b.name == nil {
		return b.saveVolumes(ctx, omit)
	}
	return b.reading(ctx, omit, func(r *reading) error {
		r.isPartial = true
		var losses []string
		if b.lostRoot != nil {
			loss, err := r.takeRootAsSaved()
			if err != nil {
				return err
			}
			losses = append(losses, loss)
		}
		m, secrets, err := r.whole(ctx, level, false)
		if err != nil {
			return err
		}
		if err := r.recordVolumes(ctx); err != nil {
			return err
		}
		losses = append(losses, r.lossesOf(b.name)...)
		if b.hasEnded && r.isAsSaved() && !b.hasNewRights() {
			losses = append(losses, "the processes of "+subjectOf(b.name)+" went back to its last save, since they had ended")
			err = r.SetLosses(ctx, b.name.Claim, losses)
		} else {
			if level < Memory && b.info.Persistence == Memory && b.isEnding() {
				losses = append(losses, "the save of "+subjectOf(b.name)+" has only its files, and not its processes")
			}
			b.hasLostMemory = b.hasEnded
			err = b.recordName(ctx, r.Tx, m, secrets, losses...)
		}
		if err == nil {
			r.markSaved(b.name, losses)
		}
		return err
	})
}

func (b *box) saveVolumes(ctx context.Context, omit omissions) error {
	return b.reading(ctx, omit, func(r *reading) error {
		r.isPartial = true
		return r.recordVolumes(ctx)
	})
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
		losses := r.lossesOf(m.volume)
		if err == nil {
			err = m.record(ctx, r.Tx, r.layers[n], losses...)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("volume %s: %w", m.Volume, err))
			continue
		}
		r.markSaved(m.volume, losses)
	}
	return errors.Join(errs...)
}

// record makes a tree the volume's.
func (m *mount) record(ctx context.Context, t *catalog.Tx, current objects.Ref, losses ...string) error {
	if current == m.saved {
		return t.SetLosses(ctx, m.volume.Claim, losses)
	}
	s, err := t.RecordLoose(catalog.Manifest{Kind: Directory, Root: current, Parent: m.parent}, nil)
	if err == nil {
		err = t.Advance(ctx, m.volume.Claim, s, nil, losses...)
	}
	if err == nil {
		m.saved = current
	}
	return err
}

// hasVolatileRoot reports whether a name has files that its engine may not leave behind. It needs the turn.
func (b *box) hasVolatileRoot() bool {
	return b.name != nil && b.info.Persistence >= Filesystem && b.instance.Info().VolatileRoot
}

// savePeriodically saves the volumes, and a name whose root a salvage could not save.
func (b *box) savePeriodically(ctx context.Context) error {
	if !b.hasVolatileRoot() {
		return b.saveVolumes(ctx, nil)
	}
	err := b.save(ctx, Filesystem, nil)
	if err != nil {
		_ = b.saveVolumes(ctx, nil) // they may not be at fault; err says that all is not well
	}
	return err
}

// scheduleSaves starts the periodic saves, unless they have been. It needs the turn.
func (b *box) scheduleSaves() {
	if !b.savesPeriodically {
		b.savesPeriodically = true
		b.update(func() { b.nextSave = time.Now().Add(b.shared.cfg.VolumeInterval) })
	}
}

func (b *box) saveVolumesAgain() {
	err := b.inTurn(context.Background(), Directory, func(ctx context.Context) error {
		if err := b.whileFrozen(ctx, func() error { return b.savePeriodically(ctx) }); err != nil {
			return err
		}
		b.publish() // for its losses
		return b.omitted()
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

func (b *box) recordName(ctx context.Context, t *catalog.Tx, m catalog.Manifest, secrets *catalog.Secrets, losses ...string) error {
	kept, err := b.settings()
	if err != nil {
		return err
	}
	m.Parent = b.parent
	s, err := t.RecordLoose(m, secrets)
	if err == nil {
		b.keepImage(ctx, t, s)
		err = t.Advance(ctx, b.name.Claim, s, kept, losses...)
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
	b.releaseSpare()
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
