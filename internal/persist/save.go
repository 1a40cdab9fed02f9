package persist

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
)

// A saver saves a layerSet from one source: a frozen guest, or what an engine left behind.
type saver struct {
	*layerSet
	changes changesFunc
	secrets secretSource
	// checkpoint adds the running processes to a manifest. It is nil in a salvage.
	checkpoint func(context.Context, *saveTx, *catalog.Manifest) (*catalog.Secrets, error)
	// isLast reports whether the guest will never run again.
	isLast func() bool
	// salvage is nil while the guest lives.
	salvage *salvageFacts
}

// saveWhatCanBe is for a sandbox that ends. It gives up the memory, then the files with secrets, and then,
// if mayOmitLargest, the files that make a snapshot too large, before it gives up all but the volumes.
// shortfall says what a save that succeeded has left out.
func (s *saver) saveWhatCanBe(
	ctx context.Context, level provider.Persistence, mayOmitLargest bool,
) (shortfall, err error) {
	err = s.save(ctx, level, nil)
	if err != nil && level == provider.Memory && ctx.Err() == nil {
		shortfall = errs.Wrap(errOnlyFiles, err)
		level = provider.Filesystem
		err = s.save(ctx, level, nil)
	}
	omit := omissions{}
	for err != nil && ctx.Err() == nil {
		hasOmittedMore := omit.addSecrets(err)
		if !hasOmittedMore && mayOmitLargest {
			hasOmittedMore = s.omitLargest(ctx, level, omit, err)
		}
		if !hasOmittedMore {
			break
		}
		err = s.save(ctx, level, omit)
	}
	if err != nil {
		if len(omit) == 0 {
			omit = nil
		}
		_ = s.saveVolumes(ctx, omit) // they may not be at fault; err already says that all is not well
		return nil, err
	}
	s.planToKeepRemains()
	return errors.Join(shortfall, s.omittedBy(s.names())), nil
}

var errOnlyFiles = fmt.Errorf("%w whole, but only its files", errs.ErrNotSaved)

// save gives the volumes, and the sandbox's name if it has one, their new heads.
// A path that cannot be read or stored is left out: see omittedBy.
func (s *saver) save(ctx context.Context, level provider.Persistence, omit omissions) error {
	if s.name == nil {
		return s.saveVolumes(ctx, omit)
	}
	return s.read(ctx, omit, func(r *saveTx) error {
		r.mayOmit = true
		return r.saveName(ctx, level)
	})
}

func (r *saveTx) saveName(ctx context.Context, level provider.Persistence) error {
	var losses []string
	if r.salvage != nil && r.salvage.lostRoot != nil {
		loss, err := r.useSavedRoot()
		if err != nil {
			return err
		}
		losses = append(losses, loss)
	}
	manifest, sealed, err := r.readWhole(ctx, wholeOptions{level: level})
	if err != nil {
		return err
	}
	if err := r.recordVolumes(ctx); err != nil {
		return err
	}
	losses = append(losses, r.lossesOf(r.name)...)

	// If no file has changed since a save that has memory, that save is worth more than a new one without.
	if r.salvage != nil && r.matchesMemorySave() && !r.hasOtherRights() {
		losses = append(losses,
			"the processes of "+r.name.subject()+" went back to its last save, since they had ended")
		if err := r.tx.SetLosses(ctx, r.name.NameLock, losses); err != nil {
			return err
		}
		r.noteSaved(r.name, losses)
		return nil
	}
	if level < provider.Memory && r.persistence() == provider.Memory && r.isLast() {
		losses = append(losses, "the save of "+r.name.subject()+" has only its files, and not its processes")
		if r.salvage != nil {
			r.salvage.replacedMemory = true
		}
	}
	if err := r.recordName(ctx, r.tx, manifest, sealed, losses...); err != nil {
		return err
	}
	r.noteSaved(r.name, losses)
	return nil
}

func (s *saver) saveVolumes(ctx context.Context, omit omissions) error {
	return s.read(ctx, omit, func(r *saveTx) error {
		r.mayOmit = true
		return r.recordVolumes(ctx)
	})
}

// recordVolumes saves each volume. One that fails does not hold back the others.
func (r *saveTx) recordVolumes(ctx context.Context) error {
	numbers := r.mountLayers(func(m *mount) bool { return m.volume != nil })
	// To read them together is faster. After any failure but a secret, each is read again by itself.
	err := r.readLayers(ctx, numbers)
	if _, isSecret := errors.AsType[*secretError](err); isSecret {
		return err
	}
	var failures []error
	for _, n := range numbers {
		if err := r.recordVolume(ctx, n); err != nil {
			failures = append(failures, fmt.Errorf("volume %s: %w", r.mounts[n-1].Volume, err))
		}
	}
	return errors.Join(failures...)
}

func (r *saveTx) recordVolume(ctx context.Context, n int) error {
	if err := r.readLayers(ctx, []int{n}); err != nil {
		return err
	}
	m := r.mounts[n-1]
	losses := r.lossesOf(m.volume)
	if err := m.record(ctx, r.tx, r.trees[n], losses...); err != nil {
		return err
	}
	r.noteSaved(m.volume, losses)
	return nil
}

// record makes a tree the head of the mount's volume.
func (m *mount) record(ctx context.Context, t *catalog.Tx, current objects.Ref, losses ...string) error {
	if current == m.saved {
		return t.SetLosses(ctx, m.volume.NameLock, losses)
	}
	s, err := t.RecordLoose(catalog.Manifest{Kind: provider.Directory, Root: current, Parent: m.parent}, nil)
	if err != nil {
		return err
	}
	if err := t.Advance(ctx, m.volume.NameLock, s, nil, losses...); err != nil {
		return err
	}
	m.saved = current
	return nil
}

// recordStart gives a name its first head, which has the trees that the sandbox started with, so that it can be
// resumed even if it is never saved. resumed describes the first mounts, whose changes are in resumed memory.
func (l *layerSet) recordStart(ctx context.Context, root objects.Ref, resumed []catalog.Mount) error {
	manifest := l.newManifest(min(l.persistence(), provider.Filesystem), root)
	for i, m := range l.mounts {
		current := m.lower.Tree
		if i < len(resumed) {
			current = resumed[i].Tree
		}
		if m.volume == nil {
			manifest.Mounts = append(manifest.Mounts, m.entry(current))
		}
	}
	return l.space.Catalog.Do(ctx, func(t *catalog.Tx) error { return l.recordName(ctx, t, manifest, nil) })
}

// recordName makes a manifest the head of the sandbox's name, together with the sandbox's settings.
func (l *layerSet) recordName(
	ctx context.Context, t *catalog.Tx, manifest catalog.Manifest, sealed *catalog.Secrets, losses ...string,
) error {
	manifest.Parent = l.parent
	s, err := t.RecordLoose(manifest, sealed)
	if err != nil {
		return err
	}
	l.keepImage(ctx, t, s)
	if err := t.Advance(ctx, l.name.NameLock, s, l.description.Get().Settings, losses...); err != nil {
		return err
	}
	l.savedTrees = append([]objects.Ref{}, s.Trees()...) // not nil, even if it has none
	return nil
}

// keepImage keeps the sandbox's image in the cache for as long as a snapshot over it exists.
func (l *layerSet) keepImage(ctx context.Context, t *catalog.Tx, s catalog.Snapshot) {
	if s.Kind == provider.Directory {
		return
	}
	if err := cache.Share(ctx, l.lease.Dirs, t.ManifestPath(s.ID)); err != nil {
		l.options().Logger.Warn("cannot keep a snapshot's image in the cache", "snapshot", s.ID, "error", err)
	}
}
