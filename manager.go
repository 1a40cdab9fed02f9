package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/ledger"
	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/store/state"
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
	if err := s.adoptBareRemains(); err != nil {
		cfg.Logger.WarnContext(ctx, "cannot take over unsaved files", "error", err)
	}
	s.lifetime, s.shutDown = context.WithCancelCause(context.Background())
	s.awaitLeaving(ctx)
	if s.recovered = s.recoverAbandoned(ctx); ctx.Err() != nil {
		s.shutDown(errManagerClosed)
		return nil, errors.Join(ctx.Err(), s.telemetry.gauges.Unregister())
	}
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
// parallel, and waits. If the context ends first, Shutdown stops the guests and returns at once,
// with [ErrNotSaved] if one had files to save. Those files are not lost, even if the program
// exits: the engines leave them behind, and the next [Open] saves them.
func (m *Manager) Shutdown(ctx context.Context) error {
	m.mu.Lock()
	m.shutDown(errManagerClosed)
	m.mu.Unlock()
	open := m.boxes()
	closed := make(chan error, 1)
	go func() { closed <- m.closeAll(ctx) }()
	select {
	case err := <-closed:
		return err
	case <-ctx.Done():
		return m.stopWaiting(ctx, open)
	}
}

// stopWaiting ends the sandboxes without a save, and leaves their release to go on by itself.
// open lists those that there were when the shutdown began.
func (m *Manager) stopWaiting(ctx context.Context, open []*box) error {
	for _, b := range m.boxes() {
		if !slices.Contains(open, b) {
			open = append(open, b)
		}
	}
	var errs []error
	isUnfinished := false
	for _, b := range open {
		select {
		case <-b.released:
			errs = append(errs, b.releaseErr)
			continue
		default:
		}
		isUnfinished = true
		b.forgoSpare(errSandboxClosed)
		if b.hasLastingState() {
			_ = leavingNote.Write(b.lease, true) // without it, a later Open or the names' next use saves the files
			errs = append(errs, fmt.Errorf("sandbox %s: %w", b.lease.ID, errNotSavedInTime))
		}
		b.hurry()
		b.end(errSandboxClosed)
	}
	if isUnfinished {
		errs = append(errs, context.Cause(ctx))
	}
	return errors.Join(errs...)
}

func (m *Manager) closeAll(ctx context.Context) error {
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
	m.collectAtClose(ctx)
	return errors.Join(errs...)
}
