package sandbox

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/snapshot"
)

// A fork and a rollback each turn a running sandbox's description into a spec, and call Manager.start.

const maxForks = 1024

// ForkOptions say what a fork copies. The zero value copies the files.
type ForkOptions struct {
	// Memory copies the running processes too.
	Memory bool
	// EvenIfMarked does so although they may hold one of [Cmd.Secrets].
	EvenIfMarked bool

	_ [0]func() // so that it can gain fields of any type
}

func (s *sandbox) Fork(ctx context.Context, n int, opts ForkOptions) (_ []Sandbox, err error) {
	ctx, end := s.begin(ctx, "fork")
	defer end(&err)
	if n < 1 || n > maxForks {
		return nil, errs.Invalidf("fork", "a count of %d is not between 1 and %d", n, maxForks)
	}
	from, err := s.takeForFork(ctx, opts)
	if err != nil {
		return nil, fmt.Errorf("fork: %w", err)
	}
	forks, startErr := s.startForks(ctx, n, from)
	removeErr := from.Remove(ctx)
	if err := errors.Join(startErr, removeErr); err != nil {
		for _, fork := range forks {
			err = errors.Join(err, fork.Close())
		}
		return nil, fmt.Errorf("fork: %w", err)
	}
	return forks, nil
}

// takeForFork returns the snapshot that forks start from, which must be removed.
func (s *sandbox) takeForFork(ctx context.Context, opts ForkOptions) (scratch, error) {
	if err := s.life.Check(lifecycle.Work); err != nil {
		return scratch{}, err
	}
	if err := s.gate.RequireSecretsKnown(ctx); err != nil {
		return scratch{}, err
	}
	return s.takeScratch(ctx, "fork", persist.SnapshotOptions{Memory: opts.Memory, EvenIfMarked: opts.EvenIfMarked})
}

// describeFork returns the spec of a fork, and fills in opts for it.
func (s *sandbox) describeFork(from scratch, opts *startOptions) Spec {
	d := s.description.Get()
	opts.log = gate.Start{Step: gate.Fork, Parent: from.head}
	opts.previous = description.Settings{Gateway: d.Settings.Gateway, HadSecrets: d.Settings.HadSecrets}
	opts.secrets, opts.inherited = s.gate.ForFork(), s.persist.InheritedSecrets()
	opts.source, opts.priority = persist.OwnSave, capacity.Immediate

	spec := specOf(d)
	spec.From = from.ID
	spec.Provider = d.Actual.Provider
	spec.Name = ""
	spec.Persistence = Ephemeral
	spec.Mounts = nil // the snapshot has the volumes as plain mounts
	return spec
}

// startForks returns the forks that have started, even if others have failed.
func (s *sandbox) startForks(ctx context.Context, n int, from scratch) ([]Sandbox, error) {
	policyVersion := s.gate.PolicyVersion()
	opts := startOptions{group: s.group, links: s.groupLinks}
	spec := s.describeFork(from, &opts)

	forks := make([]Sandbox, n)
	group, starting := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range forks {
		group.Go(func() error {
			fork, err := s.manager.Load().start(starting, spec, opts)
			if err != nil {
				return suggestFilesOnly(err)
			}
			forks[i] = fork
			return nil
		})
	}
	err := group.Wait()
	forks = slices.DeleteFunc(forks, func(fork Sandbox) bool { return fork == nil })
	if err != nil {
		return forks, err
	}
	return forks, s.passOnPolicy(ctx, forks, policyVersion)
}

// passOnPolicy gives forks the sandbox's egress policy, if that is no longer the version that they began with.
func (s *sandbox) passOnPolicy(ctx context.Context, forks []Sandbox, began int) error {
	return s.gate.WithPolicyLocked(ctx, func() error {
		if s.gate.PolicyVersion() == began {
			return nil
		}
		for _, fork := range forks {
			if err := fork.SetEgress(ctx, s.description.Get().Egress); err != nil {
				return err
			}
		}
		return nil
	})
}

func (s *sandbox) Rollback(ctx context.Context, id snapshot.ID) (_ Sandbox, err error) {
	ctx, end := s.begin(ctx, "rollback")
	defer end(&err)
	if id == "" {
		return nil, errs.Invalidf("rollback", "no snapshot")
	}
	if err := s.life.Check(lifecycle.Work); err != nil {
		return nil, err
	}
	action := audit.Action{Kind: audit.Snapshot, Op: string(gate.Rollback), Snapshot: string(id)}
	receipt, err := s.gate.Pass(ctx, action)
	if err != nil {
		return nil, fmt.Errorf("rollback: %w", err)
	}
	var next *sandbox
	err = s.exclusive(ctx, lifecycle.Work, Filesystem, func(ctx context.Context) error {
		return s.persist.WhileFrozen(ctx, func() (err error) {
			next, err = s.replace(ctx, id, receipt)
			return err
		})
	})
	if err != nil {
		return nil, fmt.Errorf("rollback: %w", receipt.Finish(err))
	}
	<-s.life.Released()
	return next, nil
}

// replace starts a frozen sandbox's successor from a snapshot, and ends the sandbox if that succeeds.
func (s *sandbox) replace(ctx context.Context, id snapshot.ID, receipt *gate.Receipt) (next *sandbox, _ error) {
	head, err := s.gate.Head()
	if err != nil {
		return nil, err
	}
	if err := s.persist.SaveVolumesWhole(ctx); err != nil {
		return nil, err
	}
	startSuccessor := func() (err error) {
		d := s.description.Get()
		spec := specOf(d)
		spec.From = id
		next, err = s.manager.Load().start(ctx, spec, startOptions{
			log:       gate.Start{Step: gate.Rollback, Parent: head},
			previous:  d.Settings,
			secrets:   s.gate.ForSuccessor(),
			inherited: s.persist.InheritedSecrets(),
			names:     s.persist.Names(),
			group:     s.group,
			links:     s.groupLinks,
			priority:  capacity.Forced, // this sandbox stands still, and is about to go
		})
		if err != nil {
			return suggestFilesOnly(err)
		}
		receipt.Record(audit.Outcome{}, nil)
		s.persist.EndSaved(errRolledBack)
		s.passDeadlineTo(next)
		s.group.replace(s, next)
		return nil
	}
	// A policy that was set from here on would not reach the successor.
	err = s.gate.WithPolicyLocked(ctx, func() error { return s.life.WhileReplacing(startSuccessor) })
	return next, err
}
