// Package pool keeps sandboxes ready that have no owner yet.
//
// A [Pool] decides how many members there are, and when to start one. Its template decides how: afresh, or as a
// clone of a seed, which is a memory snapshot of a member that has been warmed up. Starting a sandbox is the
// business of a [Launcher].
package pool

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

const (
	// refillDelay lets a claim's first commands have the processors, if members are left.
	refillDelay = 25 * time.Millisecond
	// shrinkInterval without a miss lowers the target by one.
	shrinkInterval = 30 * time.Second
	// checkInterval is how often an idle member must answer.
	checkInterval = 30 * time.Second
	// firstRetry and longestRetry bound the pause after a failure.
	firstRetry   = 100 * time.Millisecond
	longestRetry = 30 * time.Second
)

var (
	errPoolClosed = fmt.Errorf("%w: the pool is closed", errs.ErrClosed)
	errRetired    = fmt.Errorf("%w: the pool retired the sandbox", errs.ErrClosed)
)

// Stats is a pool's state, and its counts so far. It converts to the public PoolStats.
type Stats struct {
	Idle, Starting, Target int
	Hits, Misses           int
	Clones                 int
	Err                    error
}

// A Pool is safe for concurrent use.
type Pool struct {
	// work counts the goroutines that Close waits for.
	work sync.WaitGroup

	// mu guards the rest.
	mu      sync.Mutex
	changed wake.Cond
	// template is nil once the pool is closed.
	template *template
	// idle lists the members that are ready, oldest first.
	idle  []*idleMember
	stats Stats
	// The next refill is not before refillAt, and the target sinks at shrinkAt. timer is set for the earlier.
	refillAt, shrinkAt time.Time
	timer              *time.Timer
	// backoff grows with each failure and death, until a claim succeeds.
	backoff time.Duration
}

type idleMember struct {
	Member
	retire context.CancelFunc
	// claimed is closed by the claim that takes the member.
	claimed chan struct{}
}

// New returns a pool that has begun to fill.
func New(cfg Config) *Pool {
	p := new(Pool)
	p.update(func() { p.replaceLocked(newTemplate(cfg)) })
	return p
}

// update runs change under the lock, and then starts or retires whatever members are due.
func (p *Pool) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.reconcileLocked()
	p.changed.Broadcast()
}

// Update replaces the configuration and retires every idle member.
func (p *Pool) Update(cfg Config) (err error) {
	p.update(func() {
		if p.template == nil {
			err = errPoolClosed
			return
		}
		p.replaceLocked(newTemplate(cfg))
	})
	return err
}

// Close ends the idle members, and waits. It may be called more than once.
func (p *Pool) Close() {
	p.update(func() { p.replaceLocked(nil) })
	p.work.Wait()
}

func (p *Pool) replaceLocked(next *template) {
	if old := p.template; old != nil {
		old.retire()
		p.work.Go(old.cleanUp)
	}
	p.template = next
	p.idle = nil
	p.backoff = 0
	p.refillAt = time.Time{}
	p.stats = Stats{Hits: p.stats.Hits, Misses: p.stats.Misses, Clones: p.stats.Clones}
	if next != nil {
		p.stats.Target = next.Min
	}
}

// Stats describes the pool.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := p.stats
	stats.Idle = len(p.idle)
	return stats
}

// Ready waits until [Config.Min] members are idle. It fails if a refill does meanwhile.
func (p *Pool) Ready(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	earlier := p.stats.Err
	for p.template != nil {
		if len(p.idle) >= p.template.Min {
			return nil
		}
		if p.stats.Err != nil && p.stats.Err != earlier { //nolint:errorlint // only a new failure counts
			return p.stats.Err
		}
		if err := p.changed.Wait(ctx, &p.mu); err != nil {
			return errors.Join(err, p.stats.Err)
		}
	}
	return errPoolClosed
}

// reconcileLocked moves the number of members towards the target, and sets the timer for the next step.
func (p *Pool) reconcileLocked() {
	if p.timer != nil {
		p.timer.Stop()
	}
	t, now := p.template, time.Now()
	if t == nil {
		return
	}
	var due []time.Time
	if p.stats.Target > t.Min {
		if !now.Before(p.shrinkAt) {
			p.stats.Target--
			p.shrinkAt = now.Add(shrinkInterval)
		}
		due = append(due, p.shrinkAt)
	}
	for len(p.idle) > p.stats.Target {
		p.idle[0].retire()
		p.idle = p.idle[1:]
	}
	for len(p.idle)+p.stats.Starting < p.stats.Target && p.stats.Starting < t.parallelStarts() {
		if now.Before(p.refillAt) {
			due = append(due, p.refillAt)
			break
		}
		p.stats.Starting++
		t.users.Add(1)
		p.work.Go(func() {
			defer t.users.Done()
			p.runMember(t)
		})
	}
	if len(due) > 0 {
		next := slices.MinFunc(due, time.Time.Compare)
		p.timer = time.AfterFunc(time.Until(next), func() { p.update(func() {}) })
	}
}

// runMember starts one member, watches it while it is idle, and ends it unless it is claimed.
func (p *Pool) runMember(t *template) {
	ctx, retire := context.WithCancel(t.current)
	defer retire()
	member, isClone, err := t.start(ctx, StartOptions{IsEvictable: true, Evict: retire})
	if err != nil {
		p.noteFailure(t, err, ctx.Err() != nil || errors.Is(err, capacity.ErrYielded))
		return
	}
	m := &idleMember{Member: member, retire: retire, claimed: make(chan struct{})}
	p.updateIfCurrent(t, func() {
		p.stats.Starting--
		p.stats.Err = nil
		p.idle = append(p.idle, m)
		if isClone {
			p.stats.Clones++
		}
	})

	m.watch(ctx)
	// This takes the lock in any case, so a claim that is taking the member has closed m.claimed by then.
	p.updateIfCurrent(t, func() {
		if i := slices.Index(p.idle, m); i >= 0 {
			p.idle = slices.Delete(p.idle, i, i+1)
			p.backOffLocked(ctx.Err() != nil)
		}
	})
	select {
	case <-m.claimed:
	default:
		_ = m.Discard(errRetired) // an event reports it
	}
}

// noteFailure follows a refill that failed, or that gave way to another sandbox.
func (p *Pool) noteFailure(t *template, err error, gaveWay bool) {
	isOverBudget := errors.Is(err, errs.ErrOverBudget)
	p.updateIfCurrent(t, func() {
		p.stats.Starting--
		if !gaveWay {
			p.stats.Err = fmt.Errorf("refill the pool: %w", err)
		}
		p.backOffLocked(gaveWay || isOverBudget)
	})
	if !gaveWay && !isOverBudget && !errors.Is(err, errs.ErrManagerClosed) {
		t.Launcher.ReportFailure(err)
	}
}

func (p *Pool) updateIfCurrent(t *template, change func()) {
	p.update(func() {
		if p.template == t {
			change()
		}
	})
}

// backOffLocked puts off the next refill, so that a spec that cannot start or stay alive is not tried without pause.
// A lack of room is no fault of the spec, and gets the shortest pause.
func (p *Pool) backOffLocked(isForRoom bool) {
	if isForRoom {
		p.refillAt = time.Now().Add(firstRetry)
		return
	}
	if time.Since(p.refillAt) > 2*longestRetry {
		p.backoff = 0
	}
	p.backoff = min(max(2*p.backoff, firstRetry), longestRetry)
	p.refillAt = time.Now().Add(p.backoff)
}

// watch returns once the member has been claimed, has been retired, or has stopped answering.
func (m *idleMember) watch(ctx context.Context) {
	for {
		select {
		case <-time.After(checkInterval):
			if !m.Answers(ctx) {
				return
			}
		case <-m.claimed:
			return
		case <-ctx.Done():
			return
		case <-m.Ended():
			return
		}
	}
}
