package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/telemetry"
	"github.com/sandbox/sandbox/provider"
)

// Create starts a sandbox on the provider that [Manager.Route] names. If that
// one fails, no other is tried. The context bounds creation only.
func (m *Manager) Create(ctx context.Context, spec Spec) (_ Sandbox, err error) {
	ctx, end := m.telemetry.Begin(ctx, "create")
	defer end(&err)
	if err := spec.checkOutlive(); err != nil {
		return nil, err
	}
	s, err := m.start(ctx, spec, startOptions{
		log:      gate.Start{Step: gate.Create},
		previous: description.Settings{From: spec.From},
		priority: m.callersPriority(),
	})
	if err != nil {
		return nil, suggestFilesOnly(err)
	}
	return s, nil
}

// startOptions are all that a start needs beside its spec. They differ between
// a creation, a resume, a fork, a rollback, a restart and a pool's member.
type startOptions struct {
	// log says how the log begins.
	log gate.Start
	// previous has the settings of the sandbox that this one goes on from. Its Gateway, From and HadSecrets are kept.
	previous description.Settings
	// resumed is for [persist.Plan].
	resumed []description.Mount
	// secrets are those that the previous sandbox's files and memory may hold.
	secrets gate.Carryover
	// inherited stands for those of them whose values only an earlier owner had.
	inherited catalog.Fingerprints
	// source is the kind of snapshot that Spec.From is, and names are locks that the caller has already.
	source persist.Source
	names  persist.HeldNames

	// priority and evict are as in a [capacity.Request].
	priority capacity.Priority
	evict    func()
	// group, with the links to its other members, and batch are for a group's member.
	group *Group
	links []egress.Link
	batch *capacity.Batch
	// isPooled is for a pool's member. keepsRoot then says that its claim will make its root persistent.
	isPooled, keepsRoot bool
}

// callersPriority is that of a start which a caller is waiting for.
func (c *core) callersPriority() capacity.Priority {
	if c.cfg.Budget.Wait {
		return capacity.Queued
	}
	return capacity.Immediate
}

// start is the one way in which a sandbox comes to run.
func (m *Manager) start(ctx context.Context, spec Spec, opts startOptions) (*sandbox, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	p, err := m.place(ctx, spec)
	if err != nil {
		return nil, err
	}
	if p.image.Kind == imageref.Dockerfile {
		if spec, err = m.buildOnDemand(ctx, spec, p.image); err != nil {
			return nil, err
		}
		if p, err = m.place(ctx, spec); err != nil {
			return nil, err
		}
	}
	takeShare := m.budget.Take
	if opts.batch != nil {
		takeShare = opts.batch.Take
	}
	share, err := takeShare(ctx, capacity.Request{
		Limits: p.actual.Limits, IsRemote: p.actual.Capabilities.Remote, Priority: opts.priority, Evict: opts.evict,
	})
	if err != nil {
		return nil, err
	}
	defer share.MarkStarted()
	began := time.Now()
	// The lease comes before anything that a crash could leave behind.
	lease, err := m.stateDir.Acquire(p.engine.Record())
	if err != nil {
		share.Release()
		return nil, err
	}
	s := m.newSandbox(p, opts, lease, share)

	if err := s.boot(ctx, p, opts, lease); err != nil {
		return nil, s.abort(ctx, cmp.Or(context.Cause(ctx), err))
	}
	telemetry.Identify(ctx, lease.ID, p.actual.Provider)
	err = s.life.ExclusiveInAnyState(func() error {
		s.register()
		return s.finishStart(ctx, p.request, opts)
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", p.actual.Provider, err), s.life.Wait())
	}
	s.bootTime = time.Since(began)
	return s, nil
}

// newSandbox returns a sandbox that is about to boot.
func (m *Manager) newSandbox(p placement, opts startOptions, lease *state.Lease, share *capacity.Share) *sandbox {
	settings := p.settings()
	settings.Gateway = opts.previous.Gateway
	settings.From = opts.previous.From
	settings.HadSecrets = opts.previous.HadSecrets
	d := description.Sandbox{
		ID: lease.ID, Namespace: m.space.Name, Created: time.Now(),
		Settings: settings, KeepFiles: p.KeepFiles, Reset: uint32(p.Reset), Egress: p.Egress, Actual: p.actual,
	}
	first := lifecycle.Starting
	if opts.isPooled {
		first = lifecycle.Pooled
	}
	s := m.assemble(d, first, parts{p.engine, lease, share, opts.secrets, opts.inherited, opts.links})
	s.group, s.groupLinks, s.hasResumedMemory = opts.group, opts.links, p.withMemory
	return s
}

// parts are what a start or an adoption has got ready for a sandbox. The last three are as in startOptions.
type parts struct {
	engine    *engine.Engine
	lease     *state.Lease
	share     *capacity.Share
	secrets   gate.Carryover
	inherited catalog.Fingerprints
	links     []egress.Link
}

// assemble joins a sandbox's parts. It has no instance yet.
func (m *Manager) assemble(d description.Sandbox, first lifecycle.State, p parts) *sandbox {
	s := &sandbox{guest: guest{core: m.core, description: description.NewCurrent(d)}, share: p.share}
	s.manager.Store(m)
	s.salvaging, s.postponeSalvage = context.WithCancel(context.Background())
	s.life = lifecycle.New(first, lifecycle.Options{
		SaveTimeout: m.cfg.SaveTimeout, HoldTime: m.cfg.UnsavedGrace, KillGrace: m.cfg.KillGrace,
		OnTimeout: s.saveOrHold,
		OnOverdue: func(cause error) { _ = s.saveAndRelease(context.Background(), cause) }, // an event reports it
	})

	gateOptions := gate.Options{
		Decide: m.decider(), Egress: m.cfg.Egress, SourceTimeout: min(m.cfg.KillGrace, m.cfg.SaveTimeout/4),
	}
	gateOptions.Links, gateOptions.Egress.DialLink = p.links, s.dialLink
	if len(p.inherited.Prints) > 0 {
		gateOptions.MaskInherited = catalog.NewScanner(nil).With(p.inherited).Mask
	}
	s.gate = gate.New(gateOptions, s.life, s.description, p.secrets)

	s.persist = m.space.NewSandbox(persist.Parts{
		Engine: p.engine, Lease: p.lease, Life: s.life, Description: s.description, Secrets: s.gate,
		OnPeriodicSave: func(err error) { s.emit(EventVolumesSaved, err) },
	})
	s.journal = s.persist
	return s
}

// decider returns [Config.Decide] for a gate, or nil.
func (c *core) decider() gate.Decider {
	if c.cfg.Decide == nil {
		return nil
	}
	return func(ctx context.Context, l description.Listing, action audit.Action) error {
		return c.cfg.Decide(ctx, listingOf(l), action)
	}
}

// boot locks the sandbox's names, opens its log, has its mounts decided on, and starts its engine.
func (s *sandbox) boot(ctx context.Context, p placement, opts startOptions, lease *state.Lease) error {
	err := s.persist.Prepare(ctx, persist.Plan{
		Name: p.Name, Held: opts.names, Mounts: describeMounts(p.Mounts),
		From: p.from, Source: opts.source, WithMemory: p.withMemory, FilesOnly: p.FilesOnly,
		Inherited: opts.inherited, Resumed: opts.resumed,
	})
	if err != nil {
		return err
	}
	// A workspace that the caller mounts, or that comes back by a resume, a fork or a rollback, has someone's work.
	isPrepared := opts.isPooled || opts.log.Step == gate.Create && p.From != "" &&
		!slices.ContainsFunc(describeMounts(p.Mounts), description.Mount.MayBeWorkspace)
	s.description.Update(func(d *description.Sandbox) { d.AwaitsTask = isPrepared })
	opts.log.Snapshot = p.From
	if err := s.gate.OpenLog(ctx, s.manager.Load().logs, opts.log); err != nil {
		return err
	}
	if err := s.gate.PassMounts(ctx, p.Binds, s.persist.FirstMounts()); err != nil {
		return err
	}

	image, err := s.manager.Load().imageForProvider(ctx, p.image, lease.Dirs)
	if err != nil {
		return err
	}
	cfg := provider.Config{
		ID: lease.ID, Dirs: lease.Dirs, Image: image, Pull: p.Pull,
		Env: p.Env, User: p.User, Dir: p.Dir, Binds: p.Binds,
		Limits: p.actual.Limits, GPUs: p.GPUs, Outlive: p.Outlive, AllowNewPrivileges: p.AllowNewPrivileges,
		Containers: slices.Contains(p.Require, provider.Containers),
		KeepsRoot:  p.Persistence >= Filesystem || p.KeepFiles || opts.keepsRoot,
		Progress:   s.core.cfg.Progress, Observe: s.gate.Observer(),
	}
	if err := s.persist.Configure(ctx, &cfg); err != nil {
		return err
	}
	cancelSync := s.gate.SyncSoon()
	instance, err := p.engine.Start(ctx, cfg)
	cancelSync()
	if err != nil {
		return fmt.Errorf("%s: %w", p.actual.Provider, err)
	}
	s.setInstance(instance)
	return nil
}

// setInstance tells each of the sandbox's parts of the guest that has started.
func (s *sandbox) setInstance(instance provider.Instance) {
	info, sealed := instance.Info(), s.persist.ResumeState()
	s.instance = instance
	s.description.Update(func(d *description.Sandbox) {
		d.Created = time.Now()
		d.Actual.Guest = info
		d.Marked = sealed.Marked
		if len(sealed.Gateway) > 0 { // resumed processes know that gateway, and its placeholders
			d.Settings.Gateway = sealed.Gateway
		}
	})
	s.life.WatchEngine(instance.Err)
	s.gate.MaskSuspected(sealed.Masked)
	s.gate.NoteReady(info)
	s.persist.Started(instance)
}

// abort undoes a boot that failed with cause, and returns cause with any further failure.
func (s *sandbox) abort(ctx context.Context, cause error) error {
	s.life.End(cause)
	s.postponeSalvage()
	logErr := s.gate.CloseLog(cause)
	abortErr := s.persist.Abort(ctx)
	s.share.Release()
	s.life.Release(nil)
	return errors.Join(cause, abortErr, logErr)
}

// register has the manager count the sandbox, and release it when it ends.
func (s *sandbox) register() {
	s.core.addSandbox(s)
	s.share.Track(workload{s})
	s.listen()
	go s.supervise()
}

// finishStart makes a guest that has booted ready for its caller or its pool. If that fails, it ends the sandbox.
func (s *sandbox) finishStart(ctx context.Context, req request, opts startOptions) (err error) {
	defer func() {
		if err != nil {
			err = s.life.Explain(err) // first, since EndSaved would make errSandboxClosed the cause
			s.persist.EndSaved(errSandboxClosed)
		}
	}()
	sealed := s.persist.ResumeState()
	// This comes before any resumed process goes on.
	if err := s.connectNetwork(ctx, req.usesEgress || len(sealed.Gateway) > 0, req.Egress); err != nil {
		return err
	}
	if err := s.persist.RestoreRoot(ctx); err != nil {
		return err
	}
	s.runner().ResumeTimeouts(sealed.Timeouts)
	if err := s.persist.FinishStart(ctx); err != nil {
		return err
	}
	if opts.isPooled {
		s.persist.Publish()
	} else if err := s.handOver(); err != nil {
		return err
	}
	s.emit(EventStarted, nil)
	return nil
}

// connectNetwork gives a guest that is new to this process its gateway, if it needs one.
func (s *sandbox) connectNetwork(ctx context.Context, needsGateway bool, policy egress.Policy) error {
	switch {
	case needsGateway:
		return s.gate.SetPolicy(ctx, s.instance, policy)
	case s.core.cfg.ReportRefusals:
		return s.gate.ReportRefusals(ctx, s.instance)
	}
	return nil
}

// handOver is the last step of a start or a claim. From then on the sandbox's files are saved, and its clocks run.
func (s *sandbox) handOver() error {
	if err := s.persist.EnableSalvage(); err != nil {
		return err
	}
	settings := s.description.Get().Settings
	s.life.Ready(lifecycle.DeadlineIn(settings.Lifetime), settings.IdleTimeout)
	return s.persist.UpdateTerms()
}
