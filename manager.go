package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/collect"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/telemetry"
	"github.com/sandbox/sandbox/provider"
)

// DefaultNamespace is that of the manager which [Open] returns.
const DefaultNamespace = "default"

// A Manager creates sandboxes and owns them.
type Manager struct {
	*core
	// space, logs and images are those of the manager's namespace.
	space  *persist.Namespace
	logs   gate.Logs
	images *built.Store
	forBuilds
}

// A core is what a manager has in common in all its namespaces.
type core struct {
	cfg       Config
	stateDir  *state.Dir
	engines   engine.Set
	budget    *capacity.Budget
	store     *persist.Store
	allLogs   gate.Logs
	collector *collect.Collector
	telemetry *telemetry.Recorder
	recovered []Recovery

	// open is cancelled, by shutDown and under mu, when the manager is closed.
	open     context.Context
	shutDown context.CancelCauseFunc
	// calls counts the calls in progress and the background loops, which Shutdown waits for.
	calls sync.WaitGroup

	// mu guards the rest.
	mu        sync.Mutex
	managers  map[string]*Manager
	sandboxes map[*sandbox]struct{}
	pools     map[*Pool]struct{}
}

// Open returns a manager, which must be closed. It first clears up after owners that
// died: see [Manager.Recovered]. It probes no provider until one is needed.
func Open(ctx context.Context, cfg Config) (*Manager, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	c, err := newCore(cfg)
	if err != nil {
		return nil, err
	}
	m, err := c.in(DefaultNamespace)
	if err != nil {
		c.telemetry.Close()
		return nil, err
	}
	if err := cache.SweepDrafts(c.stateDir.Cache); err != nil {
		cfg.Logger.WarnContext(ctx, "cannot remove unfinished work from the cache", "error", err)
	}
	for _, recovery := range c.store.RecoverAtOpen(ctx) {
		c.recovered = append(c.recovered, recoveryOf(recovery))
	}
	if err := ctx.Err(); err != nil {
		c.telemetry.Close()
		return nil, err
	}
	c.calls.Go(func() { c.collector.Run(c.open) })
	c.calls.Go(func() { c.budget.Watch(c.open) })
	return m, nil
}

// newCore makes a manager's parts and connects them. It starts nothing.
func newCore(cfg Config) (_ *core, err error) {
	c := &core{
		cfg:       cfg,
		managers:  map[string]*Manager{},
		sandboxes: map[*sandbox]struct{}{},
		pools:     map[*Pool]struct{}{},
	}
	c.open, c.shutDown = context.WithCancelCause(context.Background())
	if c.stateDir, err = state.Open(cfg.StateDir, cfg.CacheDir); err != nil {
		return nil, err
	}
	if !cfg.NoAudit {
		if c.allLogs, err = gate.OpenLogs(c.logsDir(), cfg.Audit); err != nil {
			return nil, err
		}
	}
	c.engines = engine.NewSet(cfg.Providers, c.stateDir)
	c.budget = capacity.New(capacity.Options{
		Sandboxes: cfg.Budget.Sandboxes, CPUs: cfg.Budget.CPUs, Overcommit: cfg.Budget.Overcommit,
		Memory:     max(0, cfg.Budget.Memory), // Unlimited is negative
		Refusal:    newBudgetError,
		OnShortage: func() { c.store.DropWarmMemory() },
	})
	if c.telemetry, err = telemetry.New(cfg.TracerProvider, cfg.MeterProvider, c.sample); err != nil {
		return nil, errs.Invalid("config", err)
	}
	retention := persist.Retention{
		Snapshots: cfg.Snapshots.Retention, Logs: cfg.Audit.Retention,
		MaxLogs: cfg.Audit.MaxTotal, MaxRemains: cfg.MaxUnsaved,
	}
	c.store = persist.New(persist.Options{
		State: c.stateDir, Engines: c.engines, Budget: c.budget, Telemetry: c.telemetry, Logger: cfg.Logger,
		Retention: retention, Snapshots: cfg.Snapshots, MaxCopyOut: cfg.MaxCopyOut,
		RemoteStore: cfg.RemoteStore, ShareNames: cfg.ShareNames, LeaseTime: cfg.LeaseTime,
		MemoryDir: cfg.MemoryDir, KeepWarm: cfg.KeepWarm,
		SaveTimeout: cfg.SaveTimeout, SaveInterval: cfg.VolumeInterval, NameWait: cfg.KillGrace,
		OnChange:    func(n *persist.Namespace) { c.collector.NoteChange(n) },
		OnNameLost:  c.endHolderOf,
		OnDeadOwner: c.closeDeadOwnersLog,
		OnRecovered: func(r persist.Recovery) { c.emit(EventRecovered, r.Listing, r.Err) },
	})
	c.collector = collect.New(collect.Options{
		State: c.stateDir, Store: c.store, Logs: c.allLogs, Telemetry: c.telemetry, Logger: cfg.Logger,
		Interval: cfg.CollectInterval, SnapshotAge: retention.SnapshotAge(), MaxCache: cfg.MaxCache,
		ShareNames: cfg.ShareNames, SaveTimeout: cfg.SaveTimeout, CollectImages: c.collectAllImages,
	})
	return c, nil
}

func (c *core) logsDir() string { return filepath.Join(c.stateDir.Path, "audit") }

// endHolderOf ends the sandbox whose shared name this machine has lost.
// Its files are saved once the bucket answers, unless another machine has taken the name.
func (c *core) endHolderOf(lost *catalog.NameLock, cause error) {
	for _, s := range c.running() {
		if s.persist.Holds(lost) {
			s.life.Fail(fmt.Errorf("%s %q: %w", lost.Kind, lost.Name, cause))
		}
	}
}

func (c *core) closeDeadOwnersLog(ctx context.Context, dead description.Listing, unowned provider.Unowned) {
	if err := c.allLogs.In(dead.Namespace).Recover(ctx, dead.Log, unowned); err != nil && ctx.Err() == nil {
		c.cfg.Logger.WarnContext(ctx, "cannot close a dead owner's log", "log", dead.Log, "error", err)
	}
}

// In returns the manager as one tenant sees it. Names, snapshots, volumes, logs and built images
// are apart in each namespace; all else, Close included, is shared.
func (m *Manager) In(name string) (*Manager, error) { return m.in(name) }

func (c *core) in(name string) (*Manager, error) {
	space, err := c.store.Namespace(name)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.managers[name] == nil {
		c.managers[name] = c.newManager(space)
	}
	return c.managers[name], nil
}

// enter registers a call, which Shutdown cancels and waits for. It fails if the manager is closed.
func (c *core) enter(ctx context.Context) (_ context.Context, leave func(), _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open.Err() != nil {
		return nil, nil, errs.ErrManagerClosed
	}
	c.calls.Add(1)
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(c.open, func() { cancel(errs.ErrManagerClosed) })
	return ctx, func() {
		stop()
		cancel(nil)
		c.calls.Done()
	}, nil
}

// whileOpen runs work as a call that enter has registered.
func (c *core) whileOpen(ctx context.Context, work func(context.Context) error) error {
	ctx, leave, err := c.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	return work(ctx)
}

func (c *core) addSandbox(s *sandbox) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sandboxes[s] = struct{}{}
}

func (c *core) removeSandbox(s *sandbox) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.sandboxes, s)
}

func (c *core) addPool(p *Pool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pools[p] = struct{}{}
}

func (c *core) removePool(p *Pool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.pools, p)
}

// running returns the sandboxes whose engines have started and that have not been released.
func (c *core) running() []*sandbox {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.sandboxes))
}

// sample is the manager's [telemetry.Sampler].
func (c *core) sample() (samples []telemetry.Sample, promised int64) {
	for _, s := range c.running() {
		l := s.listing()
		samples = append(samples, telemetry.Sample{Provider: l.Provider, State: l.State, Memory: s.memoryInUse()})
	}
	return samples, c.budget.PromisedMemory()
}

// emit reports an event in all three ways: as a metric, to the logger and to [Config.OnEvent].
func (c *core) emit(kind EventKind, l description.Listing, err error) {
	c.telemetry.CountEvent(string(kind), l.Provider, err != nil)

	level := slog.LevelInfo
	attrs := []slog.Attr{slog.String("provider", l.Provider), slog.String("namespace", l.Namespace)}
	if l.ID != "" {
		attrs = append(attrs, slog.String("id", l.ID))
	}
	if l.Name != "" {
		attrs = append(attrs, slog.String("name", l.Name))
	}
	if err != nil {
		level = slog.LevelWarn
		attrs = append(attrs, slog.Any("error", err))
	}
	c.cfg.Logger.LogAttrs(context.Background(), level, "sandbox "+string(kind), attrs...)

	if c.cfg.OnEvent != nil {
		c.cfg.OnEvent(Event{Kind: kind, Time: time.Now(), Sandbox: listingOf(l), Err: err})
	}
}

// Close is Shutdown under [Config.SaveTimeout] alone.
func (m *Manager) Close() error { return m.Shutdown(context.Background()) }

// Shutdown cancels creations in progress, closes every pool, closes every sandbox in
// parallel, and waits. If the context ends first, Shutdown stops the guests and returns at once,
// with [ErrNotSaved] if one had files to save. Those files are not lost, even if the program
// exits: the engines leave them behind, and the next [Open] saves them.
func (m *Manager) Shutdown(ctx context.Context) error {
	m.refuseCalls()
	running := m.running()
	closed := make(chan error, 1)
	go func() { closed <- m.closeAll(ctx) }()
	select {
	case err := <-closed:
		return err
	case <-ctx.Done():
		return m.endAllWithoutWaiting(ctx, running)
	}
}

// refuseCalls cancels the calls that enter has registered, and refuses later ones.
func (c *core) refuseCalls() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shutDown(errs.ErrManagerClosed)
}

func (c *core) closeAll(ctx context.Context) error {
	c.calls.Wait()
	c.telemetry.Close()

	c.mu.Lock()
	pools := slices.Collect(maps.Keys(c.pools))
	c.mu.Unlock()
	for _, p := range pools {
		p.Close()
	}

	running := c.running()
	failures := make([]error, len(running))
	var closing sync.WaitGroup
	for i, s := range running {
		closing.Go(func() { failures[i] = s.saveAndRelease(ctx, errSandboxClosed) })
	}
	closing.Wait()

	c.store.DropWarmMemory()
	c.collector.AtClose(ctx)
	return errors.Join(failures...)
}

// endAllWithoutWaiting ends the sandboxes without a save, and leaves their release to go on by itself.
// running lists those that there were when the shutdown began, whose failures count too.
func (c *core) endAllWithoutWaiting(ctx context.Context, running []*sandbox) error {
	for _, s := range c.running() {
		if !slices.Contains(running, s) {
			running = append(running, s)
		}
	}
	var failures []error
	isUnfinished := false
	for _, s := range running {
		if s.life.State() == lifecycle.Released {
			failures = append(failures, s.life.Wait())
			continue
		}
		isUnfinished = true
		failures = append(failures, s.endWithoutWaiting())
	}
	if isUnfinished {
		failures = append(failures, context.Cause(ctx))
	}
	return errors.Join(failures...)
}
