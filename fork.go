package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/ledger"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

const maxForks = 1024

// ForkOptions say what a fork copies. The zero value copies the files.
type ForkOptions struct {
	// Memory copies the running processes too.
	Memory bool
	// EvenIfMarked does so although they may hold one of [Cmd.Secrets].
	EvenIfMarked bool

	_ [0]func() // so that it can gain fields of any type
}

func (b *box) Fork(ctx context.Context, n int, opts ForkOptions) (forks []Sandbox, err error) {
	ctx, done := b.begin(ctx, "fork")
	defer done(&err)
	if n < 1 || n > maxForks {
		return nil, invalid("fork", fmt.Errorf("a count of %d is not between 1 and %d", n, maxForks))
	}
	if err := b.takesWork(); err != nil {
		return nil, err
	}
	if err := b.requireSecretsKnown(ctx); err != nil {
		return nil, fmt.Errorf("fork: %w", err)
	}
	from, err := b.scratchSnapshot(ctx, "fork", SnapshotOptions{Memory: opts.Memory, EvenIfMarked: opts.EvenIfMarked})
	if err == nil {
		forks, err = b.startForks(ctx, n, from)
		err = errors.Join(err, b.shared.dropScratch(ctx, from.lease))
	}
	if err != nil {
		for _, fork := range forks {
			err = errors.Join(err, fork.Close())
		}
		return nil, fmt.Errorf("fork: %w", err)
	}
	return forks, nil
}

func (b *box) startForks(ctx context.Context, n int, from scratch) (forks []Sandbox, err error) {
	_, policyVersion := b.currentPolicy()
	spec, in := b.bequeath()
	spec.From, spec.Provider, spec.Name, spec.Persistence, spec.Mounts = from.id, b.info.Provider, "", Ephemeral, nil
	in.step, in.parent, in.name, in.volumes, in.fromName = forked, from.source, nil, nil, true
	group, starting := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	forks = make([]Sandbox, n)
	for i := range forks {
		group.Go(func() (err error) {
			forks[i], err = asSandbox(b.manager().start(starting, spec, in))
			return err
		})
	}
	err = group.Wait()
	forks = slices.DeleteFunc(forks, func(fork Sandbox) bool { return fork == nil })
	if err != nil {
		return forks, err
	}
	return forks, b.updateForks(ctx, forks, policyVersion)
}

// updateForks gives the forks the sandbox's egress policy, if that is no longer the version that they began with.
func (b *box) updateForks(ctx context.Context, forks []Sandbox, began int) error {
	if err := b.lockPolicy(ctx); err != nil {
		return err
	}
	defer b.unlockPolicy()
	policy, version := b.currentPolicy()
	if version == began {
		return nil
	}
	for _, fork := range forks {
		if err := fork.SetEgress(ctx, policy); err != nil {
			return err
		}
	}
	return nil
}

// bequeath returns what another sandbox needs in order to be like this one, or to take its place.
func (b *box) bequeath() (Spec, inheritance) {
	b.mu.Lock()
	defer b.mu.Unlock()
	spec := b.spec.clone()
	spec.Pull, spec.FilesOnly, spec.Mounts = false, false, nil
	in := inheritance{name: b.name, volumes: map[string]*nameLock{}, identity: b.identity, late: maps.Clone(b.late)}
	in.seen, in.guessed = b.seen.list(), b.guessedSecrets()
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
	ctx, done := b.begin(ctx, "rollback")
	defer done(&err)
	if id == "" {
		return nil, invalid("rollback", errors.New("no snapshot"))
	}
	if err := b.takesWork(); err != nil {
		return nil, err
	}
	receipt, err := b.pass(ctx, audit.Action{Kind: audit.Snapshot, Op: string(rolledBack), Snapshot: string(id)})
	if err != nil {
		return nil, fmt.Errorf("rollback: %w", err)
	}
	err = b.inTurn(ctx, Filesystem, func(ctx context.Context) error {
		if err := b.takesWork(); err != nil { // it may have timed out while it waited
			return err
		}
		return b.whileFrozen(ctx, func() (err error) {
			next, err = b.replace(ctx, id, receipt)
			return err
		})
	})
	if err != nil {
		return nil, fmt.Errorf("rollback: %w", receipt.ends(err))
	}
	<-b.released
	return next, nil
}

// replace starts a frozen sandbox's successor from a snapshot, and ends the sandbox if that succeeds.
func (b *box) replace(ctx context.Context, id snapshot.ID, receipt *receipt) (Sandbox, error) {
	head, err := b.head()
	if err != nil {
		return nil, err
	}
	if err := b.saveVolumes(ctx, nil); err != nil {
		return nil, err
	}
	if err := b.omittedFromVolumes(); err != nil { // the successor would lack those files for good
		return nil, err
	}
	// A policy that was set from here on would not reach the successor.
	if err := b.lockPolicy(ctx); err != nil {
		return nil, err
	}
	defer b.unlockPolicy()
	b.isReplaced.Store(true)
	defer b.isReplaced.Store(false)
	spec, in := b.bequeath()
	spec.From, in.manner = id, ledger.Forced // this one stands still, and is about to go
	in.step, in.parent, in.spent, in.createdFrom = rolledBack, head, b.spent(), b.createdFrom
	next, err := b.manager().start(ctx, spec, in)
	if err != nil {
		return nil, suggestFilesOnly(err)
	}
	receipt.done(audit.Outcome{}, nil)
	b.endSaved(errRolledBack)
	b.passDeadlineTo(next)
	return next, nil
}
