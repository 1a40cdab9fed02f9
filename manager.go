package sandbox

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/draft"
	"github.com/sandbox/sandbox/internal/ledger"
	"github.com/sandbox/sandbox/internal/state"
)

// A Manager creates sandboxes and owns them.
type Manager struct {
	*shared
	space *namespace
}

// shared is what a manager has in all its namespaces.
type shared struct {
	cfg       Config
	state     *state.Dir
	logs      *audit.Store // nil if there are none
	engines   []*engine
	telemetry telemetry
	recovered []Recovery

	ledger *ledger.Ledger
	gauge  gauge

	lifetime context.Context // ends at Close
	shutDown context.CancelCauseFunc
	calls    sync.WaitGroup
	// changed wakes the reconcile loop, and reconciled is closed when that has ended.
	changed, reconciled chan struct{}
	isTidying           atomic.Bool

	mu         sync.Mutex
	sandboxes  map[*box]struct{}
	pools      map[*Pool]struct{}
	namespaces map[string]*namespace
	copies     map[[2]string]*workingCopy
}

// Open returns a manager, which must be closed. It first clears up after owners that
// died: see [Manager.Recovered]. It probes no provider until one is needed.
func Open(ctx context.Context, cfg Config) (*Manager, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	dir, err := state.Open(cfg.StateDir, cfg.CacheDir)
	if err != nil {
		return nil, err
	}
	s := &shared{
		cfg: cfg, state: dir, changed: make(chan struct{}, 1), reconciled: make(chan struct{}),
		sandboxes: map[*box]struct{}{}, pools: map[*Pool]struct{}{}, namespaces: map[string]*namespace{}, copies: map[[2]string]*workingCopy{},
	}
	s.ledger = ledger.New(cfg.Budget.capacity(), s.checkRoom)
	for _, p := range cfg.Providers {
		s.engines = append(s.engines, &engine{Provider: p, turn: make(chan struct{}, 1)})
	}
	if err := s.openLogs(); err != nil {
		return nil, err
	}
	m, err := s.in(DefaultNamespace)
	if err != nil {
		return nil, err
	}
	if err := s.instrument(); err != nil {
		return nil, invalid("config", err)
	}
	if err := draft.Sweep(dir.Cache); err != nil {
		cfg.Logger.WarnContext(ctx, "cannot remove unfinished work from the cache", "error", err)
	}
	if s.recovered = s.recoverAbandoned(ctx); ctx.Err() != nil {
		return nil, errors.Join(ctx.Err(), s.telemetry.gauges.Unregister())
	}
	s.lifetime, s.shutDown = context.WithCancelCause(context.Background())
	go s.reconcile()
	return m, nil
}

// enter registers a call, which Close will cancel and wait for.
func (s *shared) enter(ctx context.Context) (_ context.Context, leave func(), _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lifetime.Err() != nil {
		return nil, nil, errManagerClosed
	}
	s.calls.Add(1)
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(s.lifetime, func() { cancel(errManagerClosed) })
	return ctx, func() {
		stop()
		cancel(nil)
		s.calls.Done()
	}, nil
}

func (s *shared) forget(b *box) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sandboxes, b)
}

// Close is Shutdown under [Config.SaveTimeout] alone.
func (m *Manager) Close() error { return m.Shutdown(context.Background()) }

// Shutdown cancels creations in progress, closes every pool, closes every sandbox in
// parallel, and waits. The context bounds their saves; if it ends, each engine gets up to a
// minute to write out its guest's files, and the next [Open] saves those.
func (m *Manager) Shutdown(ctx context.Context) error {
	m.mu.Lock()
	m.shutDown(errManagerClosed)
	m.mu.Unlock()
	m.calls.Wait()
	<-m.reconciled
	_ = m.telemetry.gauges.Unregister() // it may have been already

	for _, p := range m.openPools() {
		p.Close()
	}
	open := m.boxes()
	errs := make([]error, len(open))
	var closing sync.WaitGroup
	for i, b := range open {
		closing.Go(func() { errs[i] = b.finish(ctx, errSandboxClosed) })
	}
	closing.Wait()
	m.dropWarmCopies()
	return errors.Join(errs...)
}
