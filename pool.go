package sandbox

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/ledger"
	"github.com/sandbox/sandbox/internal/sys/wake"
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

const (
	// refillDelay lets a claim's first commands have the processors, if members are left.
	refillDelay = 25 * time.Millisecond
	// shrinkInterval without a miss lowers the target by one.
	shrinkInterval = 30 * time.Second
	// checkInterval is how often an idle member must answer.
	checkInterval = 30 * time.Second
	firstRetry    = 100 * time.Millisecond
	longestRetry  = 30 * time.Second
)

var (
	errPoolClosed = fmt.Errorf("the pool is %w", ErrClosed)
	errRetired    = fmt.Errorf("the sandbox is %w: its pool retired it", ErrClosed)
)

// A Pool keeps sandboxes ready that have no owner yet. It is safe for concurrent use.
type Pool struct {
	manager *Manager
	work    sync.WaitGroup

	mu       sync.Mutex
	changed  wake.Cond
	template *template // nil once the pool is closed
	idle     []*member // oldest first
	stats    PoolStats
	// The next refill is not before refillAt, and the target sinks at shrinkAt.
	refillAt, shrinkAt time.Time
	// backoff grows with each failure and death, until a claim succeeds.
	backoff time.Duration
}

type member struct {
	*box
	retire context.CancelFunc
	// taken is closed by the claim that takes it.
	taken chan struct{}
}

// NewPool checks the spec, and returns while the pool fills. See [Pool.Ready].
func (m *Manager) NewPool(ctx context.Context, cfg PoolConfig) (*Pool, error) {
	p := &Pool{manager: m}
	if err := p.adopt(ctx, cfg, true); err != nil {
		return nil, err
	}
	return p, nil
}

// Update replaces the configuration and retires every member, so a claim that
// follows gets the new spec. Claimed sandboxes go on. After an error nothing has changed.
func (p *Pool) Update(ctx context.Context, cfg PoolConfig) error { return p.adopt(ctx, cfg, false) }

func (p *Pool) adopt(ctx context.Context, cfg PoolConfig, isNew bool) error {
	m := p.manager
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	t, err := m.newTemplate(ctx, cfg)
	if err != nil {
		return err
	}
	defer m.wake()
	p.mu.Lock()
	defer p.mu.Unlock()
	if !isNew && p.template == nil {
		t.retire()
		return errPoolClosed
	}
	p.replace(t)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.pools[p] = struct{}{}
	return nil
}

// replace is called with the lock.
func (p *Pool) replace(next *template) {
	if old := p.template; old != nil {
		old.retire()
		p.work.Go(old.clearUp)
	}
	p.template, p.idle, p.backoff, p.refillAt = next, nil, 0, time.Time{}
	if p.stats.Starting, p.stats.Target, p.stats.Err = 0, 0, nil; next != nil {
		p.stats.Target = next.Min
	}
	p.changed.Broadcast()
}

// Close ends the members that nobody has claimed, and waits. It may be called more than once.
func (p *Pool) Close() error {
	p.mu.Lock()
	p.replace(nil)
	p.mu.Unlock()
	p.work.Wait()
	p.manager.mu.Lock()
	defer p.manager.mu.Unlock()
	delete(p.manager.pools, p)
	return nil
}

// Stats describes the pool.
func (p *Pool) Stats() PoolStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := p.stats
	stats.Idle = len(p.idle)
	return stats
}

// Ready waits until Min members are idle. It fails if a refill does meanwhile.
func (p *Pool) Ready(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for earlier := p.stats.Err; p.template != nil; {
		if len(p.idle) >= p.template.Min {
			return nil
		}
		if p.stats.Err != nil && p.stats.Err != earlier { //nolint:errorlint // the very same failure
			return p.stats.Err
		}
		if err := p.changed.Wait(ctx, &p.mu); err != nil {
			return errors.Join(err, p.stats.Err)
		}
	}
	return errPoolClosed
}

func (p *Pool) reconcile(now time.Time) (next time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t, stats := p.template, &p.stats
	if t == nil {
		return next
	}
	if stats.Target > t.Min {
		if !now.Before(p.shrinkAt) {
			stats.Target, p.shrinkAt = stats.Target-1, now.Add(shrinkInterval)
		}
		next = p.shrinkAt
	}
	for ; len(p.idle) > stats.Target; p.idle = p.idle[1:] {
		p.idle[0].retire()
	}
	for len(p.idle)+stats.Starting < stats.Target && stats.Starting < t.atOnce(runtime.GOMAXPROCS(0)) {
		if now.Before(p.refillAt) {
			return earliest(next, p.refillAt)
		}
		stats.Starting++
		t.members.Add(1)
		p.work.Go(func() {
			defer t.members.Done()
			p.keepMember(t)
		})
	}
	return next
}

// keepMember starts one, and ends it unless it is claimed.
func (p *Pool) keepMember(t *template) {
	ctx, retire := context.WithCancel(t.lifetime)
	defer retire()
	b, isClone, err := t.produce(ctx, inheritance{manner: ledger.Spare, giveWay: retire})
	m := &member{b, retire, make(chan struct{})}
	gaveWay := ctx.Err() != nil || errors.Is(err, ledger.ErrYielded)
	p.whileCurrent(t, func() {
		switch p.stats.Starting--; {
		case err == nil:
			p.idle, p.stats.Err = append(p.idle, m), nil
		case gaveWay:
			p.refillAt = time.Now().Add(firstRetry)
		default:
			p.stats.Err = fmt.Errorf("refill the pool: %w", err)
			p.backOff(errors.Is(err, ErrOverBudget))
		}
		if isClone {
			p.stats.Clones++
		}
	})
	if err != nil {
		if !gaveWay && !errors.Is(err, ErrOverBudget) && !errors.Is(err, errManagerClosed) {
			p.manager.emit(Event{Kind: EventRefillFailed, Sandbox: t.listing(), Err: err})
		}
		return
	}

	m.await(ctx)
	p.whileCurrent(t, func() {
		if i := slices.Index(p.idle, m); i >= 0 {
			p.idle = slices.Delete(p.idle, i, i+1)
			p.backOff(ctx.Err() != nil)
		}
	})
	select {
	case <-m.taken: // a claim was first
	default:
		_ = b.discard(errRetired) // an event reports it
	}
}

// await returns once the member has been claimed, or is of no more use.
func (m *member) await(ctx context.Context) {
	for {
		select {
		case <-time.After(checkInterval):
			if m.answers(ctx) {
				continue
			}
		case <-m.taken:
		case <-ctx.Done():
		case <-m.lifetime.Done():
		}
		return
	}
}

// whileCurrent takes the lock in any case, so that a claim in progress has finished.
func (p *Pool) whileCurrent(t *template, change func()) {
	defer p.manager.wake()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.template == t {
		change()
		p.changed.Broadcast()
	}
}

// backOff keeps a spec that cannot start, or stay alive, from being tried without pause.
func (p *Pool) backOff(isForRoom bool) {
	pause := firstRetry
	if !isForRoom {
		if time.Since(p.refillAt) > 2*longestRetry {
			p.backoff = 0
		}
		p.backoff = min(max(2*p.backoff, firstRetry), longestRetry)
		pause = p.backoff
	}
	p.refillAt = time.Now().Add(pause)
}
