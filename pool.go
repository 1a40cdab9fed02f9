package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/pool"
	"github.com/sandbox/sandbox/internal/telemetry"
	"github.com/sandbox/sandbox/provider"
)

// PoolConfig describes a pool.
type PoolConfig struct {
	// Spec is what every member is. It has no name and no volume. Its Egress is for
	// the warm-up alone, and its Persistence, Lifetime and IdleTimeout count from the claim.
	// All claims share its binds, so a writable one is a way between them.
	Spec Spec
	// WarmUp, if set, prepares a member: it may write files and leave commands running.
	// It must not keep the sandbox, or give it one of [Cmd.Secrets].
	WarmUp func(ctx context.Context, sb Sandbox) error
	// Min is how many members are kept ready. Each claim that finds none raises that
	// by one, up to Max, and it sinks back in quiet times. Max defaults to Min.
	// Claimed sandboxes do not count; [Config.Budget] bounds those.
	Min, Max int
	// NoClones starts every member afresh. Otherwise, where it is faster, they resume
	// one memory snapshot of a warmed member, and so share what its processes had
	// drawn at random, and the gateway's authority and placeholders. See [Cmd.OnRestore].
	NoClones bool
}

// PoolStats is a pool's state, and its counts so far.
type PoolStats struct {
	// Idle members are ready. Target is how many the pool is aiming for.
	Idle, Starting, Target int
	// Hits are claims that found a member, and Misses those that had to start one.
	Hits, Misses int
	// Clones counts the members that came from a memory snapshot.
	Clones int
	// Err is why the last refill failed, if it did.
	Err error
}

// A Claim is what makes a pool's member one owner's. Its fields are as in a [Spec],
// and are held to [Config.Ceiling] likewise.
type Claim struct {
	// Namespace has the name, volumes and snapshots. The default is the pool's own.
	Namespace string
	// Name needs the pool's spec to have a Persistence.
	Name string
	// Mounts, Env and Labels are added to the pool's. Commands that the warm-up left
	// running do not see Env, or the placeholders.
	Mounts []Mount
	Env    map[string]string
	Labels map[string]string
	// Egress is all that the sandbox may reach. It is quicker to apply if the pool's
	// spec has a policy, or requires [provider.Egress].
	Egress egress.Policy
	// Lifetime and IdleTimeout, if set, replace the pool's.
	Lifetime, IdleTimeout time.Duration
}

// A Pool keeps sandboxes ready that have no owner yet. It is safe for concurrent use.
type Pool struct {
	manager *Manager
	members *pool.Pool
}

// NewPool checks the spec, and returns while the pool fills. See [Pool.Ready].
func (m *Manager) NewPool(ctx context.Context, cfg PoolConfig) (*Pool, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	admitted, err := m.admitPool(ctx, cfg)
	if err != nil {
		return nil, err
	}
	p := &Pool{manager: m, members: pool.New(admitted)}
	m.addPool(p)
	return p, nil
}

// Update replaces the configuration and retires every member, so a claim that
// follows gets the new spec. Claimed sandboxes go on. After an error nothing has changed.
func (p *Pool) Update(ctx context.Context, cfg PoolConfig) error {
	return p.manager.whileOpen(ctx, func(ctx context.Context) error {
		admitted, err := p.manager.admitPool(ctx, cfg)
		if err != nil {
			return err
		}
		return p.members.Update(admitted)
	})
}

// Close ends the members that nobody has claimed, and waits. It may be called more than once.
func (p *Pool) Close() error {
	p.members.Close()
	p.manager.removePool(p)
	return nil
}

// Stats describes the pool.
func (p *Pool) Stats() PoolStats { return PoolStats(p.members.Stats()) }

// Ready waits until Min members are idle. It fails if a refill does meanwhile.
func (p *Pool) Ready(ctx context.Context) error { return p.members.Ready(ctx) }

// Claim returns a live sandbox that nobody has had, and starts one if the pool is
// empty. It never comes back: close it as any other. The context bounds the claim only.
func (p *Pool) Claim(ctx context.Context, c Claim) (_ Sandbox, err error) {
	ctx, end := p.manager.telemetry.Begin(ctx, "claim")
	defer end(&err)
	ctx, leave, err := p.manager.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	owner, err := p.manager.In(cmp.Or(c.Namespace, p.manager.space.Name))
	if err != nil {
		return nil, err
	}
	var req request
	taken, err := p.members.Claim(ctx, func(l pool.Launcher) (err error) {
		req, err = l.(*launcher).admitClaim(c)
		return err
	})
	if err != nil {
		return nil, err
	}

	s := taken.(*member).sandbox
	telemetry.Identify(ctx, s.description.Get().ID, req.Provider)
	err = s.life.Exclusive(ctx, lifecycle.Work, func(ctx context.Context) error { return s.claim(ctx, owner, req, c) })
	if err != nil {
		return nil, errors.Join(cmp.Or(context.Cause(ctx), err), s.discard(errSandboxClosed))
	}
	s.emit(EventClaimed, nil)
	return s, nil
}

// claim gives a pool's member to a caller, in the namespace of owner. req is the pool's spec with c applied.
func (s *sandbox) claim(ctx context.Context, owner *Manager, req request, c Claim) error {
	image := s.description.Get().Settings.Image
	if err := owner.takeImageFrom(ctx, s.manager.Load(), image, s.persist.Dirs()); err != nil {
		return err
	}
	if err := s.persist.MoveToCaller(ctx, owner.space, req.Persistence, req.Name); err != nil {
		return err
	}
	s.manager.Store(owner)
	s.description.Update(func(d *description.Sandbox) {
		d.Settings.Require = req.Require
		d.Settings.Env = req.Env
		d.Settings.Labels = req.Labels
		d.Settings.Lifetime = req.Lifetime
		d.Settings.IdleTimeout = req.IdleTimeout
		d.Egress = req.Egress
		d.ClaimEnv = maps.Clone(c.Env)
	})
	if err := s.gate.MoveLog(owner.logs); err != nil {
		return err
	}

	mounts := describeMounts(c.Mounts)
	description.SortMounts(mounts)
	if err := s.gate.PassMounts(ctx, nil, mounts); err != nil {
		return err
	}
	if req.usesEgress || s.description.Get().HasGateway {
		if err := s.gate.SetPolicy(ctx, s.instance, req.Egress); err != nil {
			return err
		}
	}
	for _, m := range mounts {
		if err := s.persist.Mount(ctx, m); err != nil {
			return err
		}
	}
	if len(mounts) > 0 {
		if err := s.persist.EnsureWorkingDir(ctx); err != nil {
			return err
		}
	}
	if err := s.persist.SaveFirst(ctx); err != nil {
		return err
	}
	s.life.Claim()
	return s.handOver()
}

// admitPool checks a pool's configuration, and picks the provider of all its members.
func (m *Manager) admitPool(ctx context.Context, cfg PoolConfig) (pool.Config, error) {
	cfg.Max = cmp.Or(cfg.Max, cfg.Min)
	if cfg.Min < 0 || cfg.Max < max(cfg.Min, 1) {
		const format = "a Min of %d and a Max of %d leave no room for a member"
		return pool.Config{}, errs.Invalidf("pool", format, cfg.Min, cfg.Max)
	}
	if cfg.Spec.Name != "" || len(description.VolumesOf(describeMounts(cfg.Spec.Mounts))) > 0 {
		return pool.Config{}, errs.Invalidf("pool", "a name or a volume has one owner; give it to the claim")
	}
	if err := cfg.Spec.checkOutlive(); err != nil {
		return pool.Config{}, err
	}
	p, err := m.place(ctx, cfg.Spec)
	if err != nil {
		return pool.Config{}, suggestFilesOnly(err)
	}
	l := &launcher{manager: m, spec: p.Spec, actual: p.actual, usesEgress: p.usesEgress, warmUp: cfg.WarmUp}
	l.spec.Provider = p.actual.Provider
	l.spec.Egress = cfg.Spec.Egress // the ceiling adds its rules at each start
	return pool.Config{
		Min: cfg.Min, Max: cfg.Max, Launcher: l, Budget: m.budget, Logger: m.cfg.Logger,
		MayClone:  !cfg.NoClones && p.actual.Capabilities.Persistence == Memory,
		HasWarmUp: cfg.WarmUp != nil,
	}, nil
}

// A launcher is the [pool.Launcher] of one PoolConfig.
type launcher struct {
	manager *Manager
	// spec has been admitted, and names its provider.
	spec       Spec
	actual     description.Actual
	usesEgress bool
	warmUp     func(context.Context, Sandbox) error
}

// admitClaim returns the pool's spec with a claim applied, if the ceiling and the engine allow that.
func (l *launcher) admitClaim(c Claim) (request, error) {
	spec := l.spec
	spec.Name = c.Name
	spec.Egress = c.Egress
	spec.Mounts = slices.Concat(spec.Mounts, c.Mounts)
	spec.Env = description.Merged(spec.Env, c.Env)
	spec.Labels = description.Merged(spec.Labels, c.Labels)
	spec.Lifetime = cmp.Or(c.Lifetime, spec.Lifetime)
	spec.IdleTimeout = cmp.Or(c.IdleTimeout, spec.IdleTimeout)
	req, err := l.manager.admit(spec)
	if err != nil {
		return req, err
	}
	if err := l.actual.RequirePersistence(req.persistenceNeeded()); err != nil {
		return req, err
	}
	if req.usesEgress {
		return req, l.actual.Require(provider.Egress)
	}
	return req, nil
}

func (l *launcher) Start(ctx context.Context, opts pool.StartOptions) (pool.Member, error) {
	return l.start(ctx, l.spec, opts, startOptions{log: gate.Start{Step: gate.Create}})
}

// start starts a member, which is ephemeral and has no timeouts until it is claimed.
func (l *launcher) start(
	ctx context.Context, spec Spec, asked pool.StartOptions, opts startOptions,
) (pool.Member, error) {
	opts.isPooled = true
	opts.keepsRoot = spec.Persistence >= Filesystem
	opts.previous.From = l.spec.From
	opts.priority = l.manager.callersPriority()
	if asked.IsEvictable {
		opts.priority, opts.evict = capacity.Evictable, asked.Evict
	}
	spec.Persistence = Ephemeral
	spec.Lifetime, spec.IdleTimeout = 0, 0
	spec.Pull = spec.Pull && asked.IsFirst
	s, err := l.manager.start(ctx, spec, opts)
	if err != nil {
		return nil, err
	}
	return &member{sandbox: s, launcher: l}, nil
}

func (l *launcher) ReportFailure(err error) {
	l.manager.emit(EventRefillFailed, description.Listing{
		Namespace: l.manager.space.Name, State: description.Pooled,
		Provider: l.spec.Provider, Image: l.spec.Image, Labels: l.spec.Labels,
	}, err)
}

// A seed is a [pool.Seed].
type seed struct {
	scratch
	launcher *launcher
}

func (s seed) Clone(ctx context.Context, opts pool.StartOptions) (pool.Member, error) {
	spec := s.launcher.spec
	spec.From = s.ID
	spec.FilesOnly = false
	spec.Mounts = nil             // the snapshot has them
	spec.Egress = egress.Policy{} // which was for the warm-up
	if s.launcher.usesEgress {
		spec.Require = append(slices.Clip(spec.Require), provider.Egress)
	}
	return s.launcher.start(ctx, spec, opts, startOptions{
		log: gate.Start{Step: gate.Clone, Parent: s.head}, source: persist.PoolSeed,
	})
}

// A member is a sandbox as a [pool.Member].
type member struct {
	*sandbox
	launcher *launcher
}

func (m *member) BootTime() time.Duration   { return m.bootTime }
func (m *member) Memory() int64             { return m.memoryInUse() }
func (m *member) MakeShareFirm() bool       { return m.share.MakeFirm() }
func (m *member) Ended() <-chan struct{}    { return m.life.Context().Done() }
func (m *member) End(cause error)           { m.life.End(cause) }
func (m *member) Discard(cause error) error { return m.discard(cause) }

func (m *member) WarmUp(ctx context.Context) error {
	if warmUp := m.launcher.warmUp; warmUp != nil {
		if err := warmUp(ctx, m.sandbox); err != nil {
			return fmt.Errorf("warm up: %w", err)
		}
	}
	if m.gate.MayHoldCommandSecret() { // by the warm-up, or in the memory that the member resumed
		return fmt.Errorf("%w: a command in the member was given a secret, which every claim would get", ErrSecret)
	}
	if m.persist.HasNames() {
		return errs.Invalidf("warm-up", "a volume has one owner; give it to the claim")
	}
	return nil
}

func (m *member) TakeSeed(ctx context.Context) (pool.Seed, error) {
	opts := persist.SnapshotOptions{Memory: true, Labels: map[string]string{"use": "pool"}}
	taken, err := m.takeScratch(ctx, "pool", opts)
	if err != nil {
		return nil, err
	}
	return seed{taken, m.launcher}, nil
}

func (m *member) Disconnect(ctx context.Context) error {
	if m.description.Get().HasGateway {
		return m.gate.SetPolicy(ctx, m.instance, egress.Policy{})
	}
	return m.life.Err()
}

// IsAlive is needed because news of a guest's death takes a moment to arrive.
func (m *member) IsAlive(ctx context.Context) bool {
	if watchdog, ok := m.instance.(provider.Watchdog); ok && !watchdog.IsDoomed() {
		return m.life.Err() == nil
	}
	return m.Answers(ctx)
}

func (m *member) Answers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, m.core.cfg.KillGrace)
	defer cancel()
	_, err := m.instance.Processes().List(ctx)
	return err == nil && m.life.Err() == nil
}
