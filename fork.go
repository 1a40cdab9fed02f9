package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

func (b *box) Fork(ctx context.Context, n int, opts SnapshotOptions) (forks []Sandbox, err error) {
	if n < 1 || opts.Dir != "" {
		return nil, invalid("fork", errors.New("it takes a count of at least 1, and no directory"))
	}
	if err := opts.check(); err != nil {
		return nil, invalid("options", err)
	}
	var id snapshot.ID
	err = b.inTurn(ctx, opts.kind(), func(ctx context.Context) error {
		return b.whileFrozen(ctx, func() error {
			return b.reading(ctx, nil, func(r *reading) error {
				r.withVolumes = true
				m, secrets, err := r.whole(ctx, opts.kind(), opts.EvenIfMarked)
				if err != nil {
					return err
				}
				m.Parent = b.parent
				s, err := r.Record(m, secrets)
				id = snapshot.ID(s.ID)
				return err
			})
		})
	})
	if err != nil {
		return nil, fmt.Errorf("fork: %w", err)
	}
	forks, err = b.startForks(ctx, n, id)
	err = errors.Join(err, b.manager.space.catalog.Do(context.WithoutCancel(ctx), func(t *catalog.Tx) error { return t.Delete(string(id)) }))
	if err != nil {
		for _, fork := range forks {
			err = errors.Join(err, fork.Close())
		}
		return nil, fmt.Errorf("fork: %w", err)
	}
	return forks, nil
}

func (b *box) startForks(ctx context.Context, n int, from snapshot.ID) (forks []Sandbox, err error) {
	spec, in := b.bequeath()
	spec.From, spec.Provider, spec.Name, spec.Persistence, spec.Mounts = from, b.info.Provider, "", Ephemeral, nil
	in.name, in.volumes, in.fromName = nil, nil, true
	group, starting := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	forks = make([]Sandbox, n)
	for i := range forks {
		group.Go(func() (err error) {
			forks[i], err = asSandbox(b.manager.start(starting, spec, in))
			return err
		})
	}
	err = group.Wait()
	return slices.DeleteFunc(forks, func(fork Sandbox) bool { return fork == nil }), err
}

// bequeath returns what another sandbox needs in order to be like this one, or to take its place.
func (b *box) bequeath() (Spec, inheritance) {
	b.mu.Lock()
	defer b.mu.Unlock()
	spec := b.spec.clone()
	spec.Pull, spec.FilesOnly, spec.Mounts = false, false, nil
	in := inheritance{name: b.name, volumes: map[string]*claim{}, identity: b.identity, late: maps.Clone(b.late)}
	for _, m := range b.mounts {
		if m.volume != nil {
			spec.Mounts, in.volumes[m.Volume] = append(spec.Mounts, m.Mount), m.volume
		}
	}
	if b.gateway.Load() != nil {
		spec.Require = append(spec.Require, provider.Egress)
	}
	return spec, in
}

func (b *box) Rollback(ctx context.Context, id snapshot.ID) (next Sandbox, err error) {
	if id == "" {
		return nil, invalid("rollback", errors.New("no snapshot"))
	}
	err = b.inTurn(ctx, Filesystem, func(ctx context.Context) error {
		return b.whileFrozen(ctx, func() error {
			if err := b.saveVolumes(ctx, nil); err != nil {
				return err
			}
			spec, in := b.bequeath()
			spec.From = id
			if next, err = asSandbox(b.manager.start(ctx, spec, in)); err == nil {
				b.endSaved(errRolledBack)
			}
			return err
		})
	})
	if err != nil {
		return nil, fmt.Errorf("rollback: %w", err)
	}
	<-b.released
	return next, nil
}
