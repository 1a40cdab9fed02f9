package persist

import (
	"context"
	"errors"
	"maps"

	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// SnapshotOptions say what to take. They are the public options, checked, and with Dir absolute.
type SnapshotOptions struct {
	Dir                  string
	Exclude              []string
	Memory, EvenIfMarked bool
	Labels               map[string]string
}

// Level returns the persistence that an engine needs for such a snapshot, which is also the snapshot's kind.
func (o SnapshotOptions) Level() provider.Persistence {
	switch {
	case o.Dir != "":
		return provider.Directory
	case o.Memory:
		return provider.Memory
	}
	return provider.Filesystem
}

// readFrozen runs work with a saveTx of the guest, which stands still meanwhile.
func (s *Sandbox) readFrozen(ctx context.Context, work func(*saveTx) error) error {
	return s.WhileFrozen(ctx, func() error { return s.newSaver().read(ctx, nil, work) })
}

// Snapshot stores a snapshot for the caller. The next one of the same files descends from it.
func (s *Sandbox) Snapshot(ctx context.Context, opts SnapshotOptions) (id snapshot.ID, _ error) {
	take := s.snapshotWhole
	if opts.Dir != "" {
		take = s.snapshotDirectory
	}
	err := s.readFrozen(ctx, func(r *saveTx) error {
		taken, err := take(ctx, r, opts)
		id = snapshot.ID(taken)
		return err
	})
	return id, err
}

func (s *Sandbox) snapshotWhole(ctx context.Context, r *saveTx, opts SnapshotOptions) (id string, _ error) {
	manifest, sealed, err := r.readWhole(ctx, wholeOptions{level: opts.Level(), evenIfMarked: opts.EvenIfMarked})
	if err != nil {
		return "", err
	}
	manifest.Labels = maps.Clone(opts.Labels)
	manifest.Parent = s.parent
	taken, err := r.tx.Record(manifest, sealed)
	if err != nil {
		return "", err
	}
	s.keepImage(ctx, r.tx, taken)
	s.parent = taken.ID
	if taken.Memory != nil {
		s.lastMemory = taken.ID
	}
	return taken.ID, nil
}

func (s *Sandbox) snapshotDirectory(ctx context.Context, r *saveTx, opts SnapshotOptions) (id string, _ error) {
	manifest, m, err := r.readDirectory(ctx, s.guestFiles, opts.Dir, opts.Exclude)
	if err != nil {
		return "", err
	}
	manifest.Labels = maps.Clone(opts.Labels)
	taken, err := r.tx.Record(manifest, nil)
	if err != nil {
		return "", err
	}
	if m != nil {
		m.parent = taken.ID
	}
	return taken.ID, nil
}

// A Scratch is a snapshot that is only for starting copies from. It has a
// lease, so recovery deletes it if this process dies before Remove.
type Scratch struct {
	ID snapshot.ID

	store *Store
	lease *state.Lease
}

// TakeScratch takes a snapshot of the whole sandbox, with its volumes as plain mounts.
func (s *Sandbox) TakeScratch(ctx context.Context, opts SnapshotOptions) (scratch *Scratch, _ error) {
	err := s.readFrozen(ctx, func(r *saveTx) error {
		whole := wholeOptions{level: opts.Level(), withVolumes: true, evenIfMarked: opts.EvenIfMarked}
		manifest, sealed, err := r.readWhole(ctx, whole)
		if err != nil {
			return err
		}
		manifest.Labels = opts.Labels
		manifest.Parent = s.parent
		taken, err := r.tx.RecordLoose(manifest, sealed)
		if err != nil {
			return err
		}
		s.keepImage(ctx, r.tx, taken)
		lease, err := s.options().State.Acquire(state.Record{Namespace: s.space.Name, Snapshot: taken.ID})
		if err != nil {
			return errors.Join(err, r.tx.Delete(taken.ID))
		}
		scratch = &Scratch{ID: snapshot.ID(taken.ID), store: s.space.store, lease: lease}
		return r.tx.Keep(taken.ID)
	})
	if err != nil && scratch != nil {
		return nil, errors.Join(err, scratch.Remove(ctx))
	}
	return scratch, err
}

// Remove deletes the snapshot, even if ctx has ended.
func (s *Scratch) Remove(ctx context.Context) error {
	return s.store.removeEnginelessLease(ctx, s.lease)
}

// removeEnginelessLease ends the lease of a scratch snapshot or of a memory image, even if ctx has ended.
func (s *Store) removeEnginelessLease(ctx context.Context, lease *state.Lease) error {
	n, err := s.Namespace(lease.Record.Namespace)
	if err != nil || !catalog.IsID(lease.Record.Snapshot) {
		return lease.Remove()
	}
	ctx, cancel := engine.CleanupContext(ctx)
	defer cancel()
	err = n.Catalog.Do(ctx, func(t *catalog.Tx) error { return t.Delete(lease.Record.Snapshot) })
	if err != nil && !errors.Is(err, catalog.ErrNotFound) {
		lease.Abandon()
		return err
	}
	return lease.Remove()
}
