package persist

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/snapshot"
)

// sharing says how the namespace's names are shared with other machines, if they are.
func (n *Namespace) sharing() (_ catalog.Sharing, isShared bool) {
	opts := &n.store.opts
	if !opts.ShareNames || n.Remote() == nil {
		return catalog.Sharing{}, false
	}
	return catalog.Sharing{
		Remote: n.Remote(), Namespace: n.Name, LeaseTime: opts.LeaseTime, OnLost: opts.OnNameLost,
	}, true
}

// shareClaim extends a claim to the other machines. If that fails, it releases the claim.
func (n *Namespace) shareClaim(ctx context.Context, claim *catalog.NameLock, isForRemoval bool) error {
	sharing, isShared := n.sharing()
	if !isShared {
		return nil
	}
	err := n.Catalog.Share(ctx, claim, sharing, isForRemoval)
	if err != nil {
		claim.Release()
	}
	return err
}

// ShareSnapshot lets the other machines start from a snapshot, if names are shared.
func (n *Namespace) ShareSnapshot(ctx context.Context, id snapshot.ID) error {
	sharing, isShared := n.sharing()
	if !isShared {
		return nil
	}
	err := n.Catalog.Do(ctx, func(t *catalog.Tx) error {
		taken, err := t.Load(string(id))
		if err != nil {
			return err
		}
		_, err = t.Push(ctx, taken, sharing.Remote)
		return err
	})
	if err != nil {
		return fmt.Errorf("snapshot %s is only on this machine: %w", id, err)
	}
	return nil
}

// RemoveSnapshot deletes a snapshot here and, if names are shared, in the bucket. It is enough that either has it.
func (n *Namespace) RemoveSnapshot(ctx context.Context, id snapshot.ID) error {
	store, err := n.Snapshots()
	if err != nil {
		return err
	}
	sharing, isShared := n.sharing()
	if !isShared {
		return store.Remove(ctx, id)
	}
	if info, err := store.Get(ctx, id); err == nil {
		id = info.ID // the bucket needs the whole id
	}
	localErr := store.Remove(ctx, id)
	if localErr != nil && !errors.Is(localErr, catalog.ErrNotFound) {
		return localErr
	}
	err = n.Catalog.RemoveFromBucket(ctx, string(id), sharing.Remote)
	if errors.Is(err, catalog.ErrNotFound) {
		return localErr
	}
	return err
}
