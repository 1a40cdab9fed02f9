package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/draft"
	"github.com/sandbox/sandbox/internal/state"
)

const reclaimTimeout = 30 * time.Second

// A Manager creates sandboxes and owns them.
type Manager struct {
	*shared
	space *namespace
}

// shared is what a manager has in all its namespaces.
type shared struct {
	cfg     Config
	state   *state.Dir
	engines []*engine

	lifetime context.Context // ends at Close
	shutDown context.CancelCauseFunc
	calls    sync.WaitGroup

	mu         sync.Mutex
	sandboxes  map[*box]struct{}
	namespaces map[string]*namespace
	copies     map[[2]string]*workingCopy
}

// Open returns a manager. It clears up after owners that died, and probes no
// provider until one is needed.
func Open(ctx context.Context, cfg Config) (*Manager, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	dir, err := state.Open(cfg.StateDir, cfg.CacheDir)
	if err != nil {
		return nil, err
	}
	m := &Manager{shared: &shared{
		cfg: cfg, state: dir, sandboxes: map[*box]struct{}{}, namespaces: map[string]*namespace{}, copies: map[[2]string]*workingCopy{},
	}}
	if m, err = m.In(DefaultNamespace); err != nil {
		return nil, err
	}
	for _, p := range cfg.Providers {
		m.engines = append(m.engines, &engine{Provider: p, turn: make(chan struct{}, 1)})
	}
	m.reclaimAbandoned(ctx)
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	m.lifetime, m.shutDown = context.WithCancelCause(context.Background())
	return m, nil
}

func (m *Manager) reclaimAbandoned(ctx context.Context) {
	if err := draft.Sweep(m.state.Cache); err != nil {
		m.cfg.Logger.WarnContext(ctx, "cannot remove unfinished work from the cache", "error", err)
	}
	for lease, err := range m.state.Abandoned() {
		if err == nil {
			switch e := m.engine(lease.Record.Provider); {
			case e != nil:
				err = release(ctx, e, lease)
			case lease.Record.Provider == "":
				err = lease.Remove()
			default:
				lease.Abandon() // for a manager that has its provider
			}
		}
		if err != nil {
			m.cfg.Logger.WarnContext(ctx, "cannot reclaim an abandoned sandbox", "error", err)
		}
		if ctx.Err() != nil {
			return
		}
	}
}

// release frees all that a lease stands for, even if ctx has ended.
func release(ctx context.Context, e *engine, lease *state.Lease) error {
	if err := reclaim(ctx, e, lease); err != nil {
		return err
	}
	return lease.Remove()
}

// reclaim abandons the lease if it fails, for a later attempt.
func reclaim(ctx context.Context, e *engine, lease *state.Lease) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reclaimTimeout)
	defer cancel()
	if err := e.Reclaim(ctx, lease.Dirs); err != nil {
		lease.Abandon()
		return fmt.Errorf("reclaim sandbox %s: %w", lease.ID, err)
	}
	return nil
}

// enter registers a call, which Close will cancel and wait for.
func (m *Manager) enter(ctx context.Context) (_ context.Context, leave func(), _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.lifetime.Err() != nil {
		return nil, nil, errManagerClosed
	}
	m.calls.Add(1)
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(m.lifetime, func() { cancel(errManagerClosed) })
	return ctx, func() {
		stop()
		cancel(nil)
		m.calls.Done()
	}, nil
}

func (m *Manager) forget(b *box) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.sandboxes, b)
}

// Close is Shutdown under [Config.SaveTimeout] alone.
func (m *Manager) Close() error { return m.Shutdown(context.Background()) }

// Shutdown cancels creations in progress, closes every sandbox in parallel, and
// waits. The context bounds their saves; they end even if it does.
func (m *Manager) Shutdown(ctx context.Context) error {
	m.mu.Lock()
	m.shutDown(errManagerClosed)
	m.mu.Unlock()
	m.calls.Wait()

	m.mu.Lock()
	open := slices.Collect(maps.Keys(m.sandboxes))
	m.mu.Unlock()
	errs := make([]error, len(open))
	var closing sync.WaitGroup
	for i, b := range open {
		closing.Go(func() { errs[i] = b.finish(ctx, errSandboxClosed) })
	}
	closing.Wait()
	return errors.Join(errs...)
}
