package sandbox

import (
	"context"
	"errors"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/snapshot"
)

// A scratch is a snapshot that is only for starting copies from. It goes with its
// lease, so it does not outlast this process.
type scratch struct {
	id    snapshot.ID
	lease *state.Lease
	// source is the head of the log of the sandbox that it was taken from.
	source audit.Head
}

func (b *box) scratchSnapshot(ctx context.Context, use string, opts SnapshotOptions) (s scratch, err error) {
	s.id, err = b.passSnapshot(ctx, use, opts, func(ctx context.Context, opts SnapshotOptions) (id snapshot.ID, _ error) {
		err := b.reading(ctx, nil, func(r *reading) error {
			r.withVolumes = true
			m, secrets, err := r.whole(ctx, opts.kind(), opts.EvenIfMarked)
			if err != nil {
				return err
			}
			m.Parent, m.Labels = b.parent, opts.Labels
			taken, err := r.RecordLoose(m, secrets)
			if err != nil {
				return err
			}
			b.keepImage(ctx, r.Tx, taken)
			id = snapshot.ID(taken.ID)
			if s.lease, err = b.shared.state.Acquire(state.Record{Namespace: b.manager().space.name, Snapshot: taken.ID}); err != nil {
				return errors.Join(err, r.Delete(taken.ID))
			}
			return r.Keep(taken.ID)
		})
		return id, err
	})
	if err == nil {
		s.source, err = b.head()
	}
	if err != nil && s.lease != nil {
		return scratch{}, errors.Join(err, b.shared.dropScratch(ctx, s.lease))
	}
	return s, err
}

// dropScratch ends a lease that has no engine, even if ctx has ended.
func (s *shared) dropScratch(ctx context.Context, lease *state.Lease) error {
	if m, err := s.in(lease.Record.Namespace); err == nil && catalog.IsID(lease.Record.Snapshot) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reclaimTimeout)
		defer cancel()
		err := m.space.catalog.Do(ctx, func(t *catalog.Tx) error { return t.Delete(lease.Record.Snapshot) })
		if err != nil && !errors.Is(err, ErrNotFound) {
			lease.Abandon()
			return err
		}
	}
	return lease.Remove()
}
