package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/telemetry"
	"github.com/sandbox/sandbox/provider"
)

// This file has how a running sandbox passes from one owner to the next. See [Spec.Outlive].

func (s *sandbox) Detach(ctx context.Context) (err error) {
	ctx, end := s.begin(ctx, "detach")
	defer end(&err)
	err = s.life.Exclusive(ctx, lifecycle.Work, func(ctx context.Context) error {
		if !s.persist.CanOutlive() {
			return errs.Invalidf("detach", "the sandbox would end; it needs a name and a Spec.Outlive")
		}
		if err := s.persist.AwaitMemory(ctx); err != nil {
			return err
		}
		if err := s.persist.UpdateTerms(); err != nil {
			return err
		}
		s.life.End(errHandedOver)
		return nil
	})
	if err != nil {
		return fmt.Errorf("detach: %w", err)
	}
	releaseErr := s.life.Wait()
	if cause := s.life.Err(); !errors.Is(cause, ErrDetached) { // it had just ended
		return fmt.Errorf("detach: %w", errors.Join(cause, releaseErr))
	}
	return releaseErr
}

// Detach is like [Manager.Shutdown], but leaves running each sandbox that can outlive its owner. One that cannot be
// handed over before ctx ends is closed with the others.
func (m *Manager) Detach(ctx context.Context) error {
	m.refuseCalls()
	m.calls.Wait() // so that no start or adoption is missed
	running := m.running()
	failures := make([]error, len(running))
	var detaching sync.WaitGroup
	for i, s := range running {
		if s.persist.CanOutlive() && s.life.State() == lifecycle.Running {
			detaching.Go(func() { failures[i] = s.Detach(ctx) })
		}
	}
	detaching.Wait()
	return errors.Join(append(failures, m.Shutdown(ctx))...)
}

// leave is release for a sandbox that runs on.
func (s *sandbox) leave(cause error) error {
	defer s.share.Release()
	defer s.postponeSalvage()
	if outliver, ok := s.instance.(provider.Outliver); ok {
		outliver.Detach()
	}
	s.gate.CloseGateway()
	return s.life.ExclusiveInAnyState(func() error {
		defer s.persist.Leave() // last, since an adopter goes on with the log
		return s.gate.CloseLog(cause)
	})
}

// adopt takes over the sandbox of that name if it runs with no owner, and otherwise returns nil. With FilesOnly, or if
// the sandbox turns out to be dead, it leaves the name to be resumed from its files.
func (m *Manager) adopt(ctx context.Context, name string, changes Spec) (*sandbox, error) {
	u, err := m.space.OpenUnowned(ctx, name)
	if u == nil {
		return nil, err
	}
	if changes.FilesOnly {
		defer u.Close()
		return nil, u.Stop(ctx)
	}
	req, share, err := m.admitAdoption(ctx, u, changes)
	if err != nil {
		u.Close()
		return nil, err
	}
	defer share.MarkStarted()
	telemetry.Identify(ctx, u.Lease.ID, u.Engine.Name())

	s := m.assemble(adoptedDescription(u.Description, req), lifecycle.Starting, parts{
		engine: u.Engine, lease: u.Lease, share: share,
		secrets: gate.FromLastOwner(u.Masked, u.Spent), inherited: u.Inherited,
	})
	err = s.takeOver(ctx, u, req)
	if err == nil {
		return s, nil
	}
	isDead := errors.Is(err, ErrDead)
	if isDead {
		err = u.Stop(ctx)
	}
	cause := errs.Wrap(ErrClosed, errors.New("the adoption failed"))
	s.life.End(cause)
	err = errors.Join(err, s.leave(cause))
	s.life.Release(nil)
	if err != nil && !isDead && !m.space.IsWaiting(name) { // it ended meanwhile, which is why it did not answer
		return nil, nil
	}
	return nil, err
}

// admitAdoption holds a running sandbox, with the changes, to this manager's ceiling and budget.
func (m *Manager) admitAdoption(
	ctx context.Context, u *persist.Unowned, changes Spec,
) (request, *capacity.Share, error) {
	d := u.Description
	if from := d.Settings.From; changes.From != "" && !description.IsSameSnapshot(from, changes.From) {
		return request{}, nil, notCreatedFrom(d.Name, changes.From)
	}
	spec, err := resumedSpec(d.Settings, changes)
	if err != nil {
		return request{}, nil, errs.Invalid("spec", err)
	}
	spec.Name, spec.From = d.Name, ""
	req, err := m.admit(spec)
	if err != nil {
		return req, nil, err
	}
	_, obstacles := req.obstaclesOn(ctx, u.Engine)
	if ctx.Err() != nil {
		return req, nil, context.Cause(ctx)
	}
	if len(obstacles) > 0 {
		return req, nil, fmt.Errorf("%w: sandbox %q runs on %s, and %w", errRuns, d.Name, u.Engine.Name(), &obstacles[0])
	}
	if fixed := req.firstFixedChange(d); fixed != "" {
		return req, nil, fmt.Errorf("%w: sandbox %q runs with another %s", errRuns, d.Name, fixed)
	}
	share, err := m.budget.Take(ctx, capacity.Request{
		Limits: d.Actual.Limits, IsRemote: d.Actual.Capabilities.Remote, Priority: m.callersPriority(),
	})
	return req, share, err
}

// errRuns is the [ErrIncompatible] of a resume that asks for what a running sandbox cannot be given.
var errRuns = errs.Reword(ErrIncompatible, "the running sandbox does not fit")

// firstFixedChange names something that the request would change and that a running sandbox keeps, or returns "".
func (r request) firstFixedChange(d description.Sandbox) string {
	had := d.Settings
	limits, _ := description.EnforcedLimits(r.Limits, d.Actual.Capabilities)
	dropsVariable := slices.ContainsFunc(slices.Collect(maps.Keys(had.Env)), func(name string) bool {
		_, isKept := r.Env[name]
		return !isKept
	})
	switch {
	case r.Provider != "" && r.Provider != d.Actual.Provider:
		return "provider"
	case r.Image != had.Image:
		return "image"
	case r.User != had.User:
		return "user"
	case r.Dir != had.Dir:
		return "working directory"
	case limits != d.Actual.Limits:
		return "set of limits"
	case r.GPUs != had.GPUs:
		return "number of GPUs"
	case !slices.Equal(r.Binds, had.Binds):
		return "list of binds"
	case len(r.Mounts) != len(description.VolumesOf(had.Mounts)):
		return "list of mounts"
	case r.AllowNewPrivileges != had.AllowNewPrivileges:
		return "right to new privileges"
	case slices.Contains(r.Require, provider.Containers) != had.HasContainers():
		return "right to run containers"
	case dropsVariable:
		return "set of variables"
	case r.Persistence >= Filesystem && had.Persistence < Filesystem:
		return "persistence"
	}
	return ""
}

// adoptedDescription returns the description of a running sandbox under its adopter's request.
func adoptedDescription(d description.Sandbox, req request) description.Sandbox {
	had := d.Settings
	d.Settings = req.settings()
	d.Settings.Mounts, d.Settings.Gateway, d.Settings.Log, d.Settings.From = had.Mounts, had.Gateway, had.Log, had.From
	d.Settings.HadSecrets = had.HadSecrets
	d.Egress = req.Egress
	added := maps.Clone(req.Env)
	maps.DeleteFunc(added, func(name, value string) bool {
		old, isKnown := had.Env[name]
		return isKnown && old == value
	})
	d.ClaimEnv = description.Merged(d.ClaimEnv, added)
	return d
}

// takeOver is the boot and the start of an adopted sandbox. If it fails, the caller is to leave the sandbox.
func (s *sandbox) takeOver(ctx context.Context, u *persist.Unowned, req request) error {
	if err := s.persist.Adopt(ctx, u); err != nil {
		return err
	}
	had := u.Description
	start := gate.Start{Step: gate.Adopt, Log: had.Settings.Log, FormerEnv: had.Settings.Env, UnownedSince: u.Since}
	if err := s.gate.OpenLog(ctx, s.manager.Load().logs, start); err != nil {
		return err
	}
	// This manager's Decide has not been asked what the guest may see.
	if s.core.cfg.Decide != nil {
		if err := s.gate.PassMounts(ctx, had.Settings.Binds, had.Settings.Mounts); err != nil {
			return err
		}
	}
	instance, err := u.Engine.Provider.(provider.Adopter).Adopt(ctx, provider.Config{
		ID: had.ID, Dirs: u.Lease.Dirs, KeepMark: s.persist.KeepMark(),
		Limits: had.Actual.Limits, Binds: had.Settings.Binds, Observe: s.gate.Observer(),
	}, had.Actual.Guest)
	if err != nil {
		return fmt.Errorf("%s: %w", had.Actual.Provider, cmp.Or(context.Cause(ctx), err))
	}
	s.instance = instance
	s.life.WatchEngine(instance.Err)
	s.gate.NoteReady(instance.Info())

	// A caller that gave up from here on would cost the guest its processes.
	ctx, cancel := s.life.Uninterrupted(ctx)
	defer cancel()
	if err := s.connectNetwork(ctx, req.usesEgress || had.HasGateway, req.Egress); err != nil {
		return err
	}
	return s.life.ExclusiveInAnyState(func() error { return s.finishAdoption(u) })
}

// finishAdoption lets an adopted sandbox's clocks go on, and has the manager count it.
func (s *sandbox) finishAdoption(u *persist.Unowned) error {
	settings := s.description.Get().Settings
	deadline := u.Deadline
	if settings.Lifetime != u.Description.Settings.Lifetime {
		deadline = lifecycle.DeadlineIn(settings.Lifetime)
	}
	left := map[ProcessID]time.Duration{}
	for id, at := range u.Commands {
		left[id] = time.Until(at)
	}
	s.runner().ResumeTimeouts(left)
	s.persist.Adopted(s.instance)
	s.life.Ready(deadline, settings.IdleTimeout)
	if err := s.persist.UpdateTerms(); err != nil {
		return err
	}
	s.register()
	s.emit(EventAdopted, nil)
	return nil
}
