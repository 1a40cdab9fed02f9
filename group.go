package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/snapshot"
)

// A Group is sandboxes that pause, fork and end as one. [Manager.StartGroup] makes one, which must be closed. It is
// safe for concurrent use.
//
// A save of a group is of one moment: every member stands still from before the first is saved until the last has been.
// Connections between members do not come back from a save, so a database's open transaction is rolled back there.
type Group struct {
	manager *Manager
	spec    GroupSpec
	members []*groupMember
	// assembled is closed once every member has its sandbox.
	assembled chan struct{}
	// newVolumes did not exist when the budget admitted the group.
	newVolumes []string
	// saving is held for a save, since two would each wait for the members that the other holds.
	saving chan struct{}
}

// A groupMember is a [Member] of a group that runs.
type groupMember struct {
	Member
	// isNew says that the sandbox was created for this group, and not resumed or forked.
	isNew bool
	// current is nil until the member has started. A rollback or a restart replaces it.
	current atomic.Pointer[sandbox]
	// command is nil if there is none. It is set before started is closed.
	command        *memberCommand
	started, ready chan struct{}
}

func (m *groupMember) sandbox() *sandbox { return m.current.Load() }

func newGroup(m *Manager, spec GroupSpec) *Group {
	spec.Members = slices.Clone(spec.Members)
	g := &Group{manager: m, spec: spec, assembled: make(chan struct{}), saving: make(chan struct{}, 1)}
	for _, asked := range spec.Members {
		member := &groupMember{Member: asked, started: make(chan struct{}), ready: make(chan struct{})}
		g.members = append(g.members, member)
	}
	return g
}

func (g *Group) find(name string) *groupMember {
	if i := slices.IndexFunc(g.members, func(m *groupMember) bool { return m.Name == name }); i >= 0 {
		return g.members[i]
	}
	return nil
}

// Member returns the sandbox of the member with that name, or nil. After its [Sandbox.Rollback] or [Sandbox.Restart],
// that is the successor, whose command the group does not run.
func (g *Group) Member(name string) Sandbox {
	if m := g.find(name); m != nil {
		return m.sandbox()
	}
	return nil
}

// replace puts next in the place of previous, if that is a member. g may be nil.
func (g *Group) replace(previous, next *sandbox) {
	if g == nil {
		return
	}
	for _, m := range g.members {
		m.current.CompareAndSwap(previous, next)
	}
}

// Command returns a member's command, or nil if it has none.
func (g *Group) Command(name string) *Process {
	if m := g.find(name); m != nil && m.command != nil {
		return m.command.process
	}
	return nil
}

// await returns a link's target. A process that comes back with its memory may connect before the others are back.
func (g *Group) await(ctx context.Context, name string) (*sandbox, error) {
	select {
	case <-g.assembled:
		return g.find(name).sandbox(), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// A memberFunc is some work on m, which has index i among those that are worked on.
type memberFunc func(ctx context.Context, i int, m *groupMember) error

// eachMember calls work for all of members at once. The first error ends the others' context.
func eachMember(ctx context.Context, members []*groupMember, work memberFunc) error {
	all, ctx := errgroup.WithContext(ctx)
	for i, m := range members {
		all.Go(func() error {
			if err := work(ctx, i, m); err != nil {
				return fmt.Errorf("member %s: %w", m.Name, err)
			}
			return nil
		})
	}
	return all.Wait()
}

// saveEach is like eachMember, for work that freezes its member once.
func (g *Group) saveEach(ctx context.Context, members []*groupMember, save memberFunc) error {
	select {
	case g.saving <- struct{}{}:
		defer func() { <-g.saving }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	cohort := lifecycle.NewCohort(len(members))
	err := eachMember(cohort.Join(ctx), members, func(ctx context.Context, i int, m *groupMember) error {
		if err := cmp.Or(m.sandbox().Err(), context.Cause(ctx)); err != nil {
			return err
		}
		if err := save(ctx, i, m); err != nil {
			return err
		}
		cohort.Leave()
		return nil
	})
	return cmp.Or(err, cohort.Err())
}

// Snapshot takes one of each member, and returns them by the members' names. To start from them, give each member its
// own as [Spec.From].
func (g *Group) Snapshot(ctx context.Context, opts SnapshotOptions) (map[string]snapshot.ID, error) {
	ids := make([]snapshot.ID, len(g.members))
	err := g.saveEach(ctx, g.members, func(ctx context.Context, i int, m *groupMember) (err error) {
		ids[i], err = m.sandbox().Snapshot(ctx, opts)
		return err
	})
	byName := map[string]snapshot.ID{}
	for i, id := range ids {
		byName[g.members[i].Name] = id
		if err != nil && id != "" {
			err = errors.Join(err, g.manager.RemoveSnapshot(context.WithoutCancel(ctx), id))
		}
	}
	if err != nil {
		return nil, err
	}
	return byName, nil
}

// Fork starts n ephemeral copies of the group, as [Sandbox.Fork] does of one sandbox. Without opts.Memory, each copy
// runs the members' commands again.
func (g *Group) Fork(ctx context.Context, n int, opts ForkOptions) (forks []*Group, err error) {
	ctx, end := g.manager.telemetry.Begin(ctx, "fork-group")
	defer end(&err)
	if n < 1 || n > maxForks/len(g.members) {
		return nil, errs.Invalidf("fork", "%d groups would not have from 1 to %d sandboxes", n, maxForks)
	}
	from := make([]scratch, len(g.members))
	err = g.saveEach(ctx, g.members, func(ctx context.Context, i int, m *groupMember) (err error) {
		from[i], err = m.sandbox().takeForFork(ctx, opts)
		return err
	})
	for len(forks) < n && err == nil {
		var fork *Group
		if fork, err = g.startFork(ctx, from); err == nil {
			forks = append(forks, fork)
		}
	}
	for _, taken := range from {
		if taken.Scratch != nil {
			err = errors.Join(err, taken.Remove(ctx))
		}
	}
	if err != nil {
		for _, fork := range forks {
			err = errors.Join(err, fork.Close())
		}
		return nil, fmt.Errorf("fork: %w", err)
	}
	return forks, nil
}

func (g *Group) startFork(ctx context.Context, from []scratch) (*Group, error) {
	spec := GroupSpec{Members: slices.Clone(g.spec.Members)}
	for i := range spec.Members {
		spec.Members[i].Spec.Mounts = nil // a fork has no volumes, so its failure must remove none
		cmd := &spec.Members[i].Cmd
		cmd.Stdin, cmd.Stdout, cmd.Stderr = nil, nil, nil
	}
	fork := newGroup(g.manager, spec)
	return fork, fork.start(ctx, func(ctx context.Context, i int, opts startOptions) (*sandbox, error) {
		parent := g.members[i].sandbox()
		version := parent.gate.PolicyVersion()
		own := parent.describeFork(from[i], &opts)
		own.Labels[GroupLabel] = "" // or it would pass for a member of the named group
		child, err := g.manager.start(ctx, own, opts)
		if err != nil {
			return nil, err
		}
		return child, parent.passOnPolicy(ctx, []Sandbox{child}, version)
	})
}

// Pause saves a named group and ends it, for [Manager.StartGroup] to resume. If any save fails, all the members go on.
func (g *Group) Pause(ctx context.Context) error { return g.pause(ctx, g.members) }

func (g *Group) pause(ctx context.Context, members []*groupMember) error {
	shortfalls := make([]error, len(members))
	err := g.saveEach(ctx, members, func(ctx context.Context, i int, m *groupMember) error {
		err := m.sandbox().Pause(ctx)
		if errors.Is(m.sandbox().Err(), errPaused) { // all were saved, so the others must end too
			shortfalls[i], err = err, nil
		}
		return err
	})
	return errors.Join(err, errors.Join(shortfalls...))
}

// pauseRunning pauses, as one, those of members that run and have names. It is for just before their Close, which has
// the outcome, or saves what it can.
func (g *Group) pauseRunning(ctx context.Context, members []*groupMember) {
	_ = g.pause(ctx, slices.DeleteFunc(slices.Clone(members), func(m *groupMember) bool {
		return m.sandbox() == nil || m.sandbox().Err() != nil || m.sandbox().Info().Name == ""
	}))
}

// Close ends every member, as [Sandbox.Close] does. What still runs of a named group is paused as one if it can be.
func (g *Group) Close() error {
	if g.spec.Name != "" {
		g.pauseRunning(context.Background(), g.members)
	}
	failures := make([]error, len(g.members))
	var closing sync.WaitGroup
	for i, m := range g.members {
		closing.Go(func() { failures[i] = m.sandbox().Close() })
	}
	closing.Wait()
	return errors.Join(failures...)
}
