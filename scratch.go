package sandbox

import (
	"context"
	"errors"

	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/state"
	"github.com/sandbox/sandbox/snapshot"
)

// scratchSnapshot takes one that is only for starting copies from. It goes with its
// lease, so it does not outlast this process.
func (b *box) scratchSnapshot(ctx context.Context, opts SnapshotOptions) (id snapshot.ID, lease *state.Lease, err error) {
	err = b.inTurn(ctx, opts.kind(), func(ctx context.Context) error {
		return b.whileFrozen(ctx, func() error {
			return b.reading(ctx, nil, func(r *reading) error {
				r.withVolumes = true
				m, secrets, err := r.whole(ctx, opts.kind(), opts.EvenIfMarked)
				if err != nil {
					return err
				}
				m.Parent, m.Labels = b.parent, opts.Labels
				s, err := b.record(ctx, r.Tx, m, secrets)
				if err != nil {
					return err
				}
				id = snapshot.ID(s.ID)
				if lease, err = b.shared.state.Acquire(state.Record{Namespace: b.manager().space.name, Snapshot: s.ID}); err != nil {
					return errors.Join(err, r.Delete(s.ID))
				}
				return nil
			})
		})
	})
	if err != nil && lease != nil {
		err, lease = errors.Join(err, b.shared.dropScratch(ctx, lease)), nil
	}
	return id, lease, err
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
