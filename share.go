package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/snapshot"
)

// sharing says how this namespace's names are shared, if they are.
func (m *Manager) sharing() (_ catalog.Sharing, isShared bool) {
	if !m.cfg.ShareNames || m.space.remote() == nil {
		return catalog.Sharing{}, false
	}
	return catalog.Sharing{Remote: m.space.remote(), Namespace: m.space.name, LeaseTime: m.cfg.LeaseTime, OnLost: m.endHolder}, true
}

// share extends a claim to the other machines, or releases it.
func (m *Manager) share(ctx context.Context, claim *catalog.Claim, isForRemoval bool) error {
	s, isShared := m.sharing()
	if !isShared {
		return nil
	}
	err := m.space.catalog.Share(ctx, claim, s, isForRemoval)
	if err != nil {
		claim.Release()
	}
	return err
}

// endHolder stops a sandbox before another machine can start its twin. Its files are saved once the store answers, if none has.
func (s *shared) endHolder(lost *catalog.Claim, cause error) {
	for _, b := range s.boxes() {
		b.mu.Lock()
		holds := slices.ContainsFunc(b.names(), func(name *nameLock) bool { return name.Claim == lost })
		b.mu.Unlock()
		if holds {
			b.destroy(fmt.Errorf("%s %q: %w", lost.Kind, lost.Name, cause))
		}
	}
}

// shareSnapshot lets the other machines start from one.
func (m *Manager) shareSnapshot(ctx context.Context, id snapshot.ID) error {
	s, isShared := m.sharing()
	if !isShared {
		return nil
	}
	err := m.space.catalog.Do(ctx, func(t *catalog.Tx) error {
		taken, err := t.Load(string(id))
		if err == nil {
			_, err = t.Push(ctx, taken, s.Remote)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("%s is only on this machine: %w", id, err)
	}
	return nil
}

// RemoveSnapshot deletes a snapshot as [snapshot.Store.Remove] does. With [Config.ShareNames] it
// deletes the copy in the remote store too, and it is enough that either has the snapshot.
func (m *Manager) RemoveSnapshot(ctx context.Context, id snapshot.ID) error {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	store, err := m.space.store()
	if err != nil {
		return err
	}
	s, isShared := m.sharing()
	if !isShared {
		return store.Remove(ctx, id)
	}
	if info, err := store.Get(ctx, id); err == nil {
		id = info.ID // the remote store needs the whole id
	}
	localErr := store.Remove(ctx, id)
	if localErr != nil && !errors.Is(localErr, ErrNotFound) {
		return localErr
	}
	err = m.space.catalog.RemoveFromBucket(ctx, string(id), s.Remote)
	if errors.Is(err, ErrNotFound) {
		return localErr
	}
	return err
}
