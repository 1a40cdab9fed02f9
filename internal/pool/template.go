package pool

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/errs"
)

// slowBoot makes a seed worth a try even without a warm-up.
const slowBoot = 250 * time.Millisecond

// A template starts a pool's members for as long as its configuration stands.
type template struct {
	Config

	// current ends, by retire, when the pool is updated or closed.
	current context.Context
	retire  context.CancelFunc
	// users counts the idle members and the starts in progress, which may need the seed.
	users sync.WaitGroup

	// mu guards the rest. It is taken after Pool.mu.
	mu sync.Mutex
	// seed is nil until there is one. isSeeding says that one is being taken, and hasTriedSeed that none will be again.
	seed                    Seed
	isSeeding, hasTriedSeed bool
	// coldStarts counts the members that were started afresh.
	coldStarts int
	// coldTime and cloneTime are the best times so far, with the warm-up.
	coldTime, cloneTime time.Duration
	// memory is what a member used at the end of its warm-up.
	memory int64
}

func newTemplate(cfg Config) *template {
	t := &template{Config: cfg}
	t.current, t.retire = context.WithCancel(context.Background())
	return t
}

// parallelStarts has other members wait for the first, and for the seed, which they may be cloned from.
func (t *template) parallelStarts() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.coldStarts == 0 || t.isSeeding {
		return 1
	}
	return runtime.GOMAXPROCS(0)
}

// start returns a member that is warm and has no network, by whichever way has been faster.
func (t *template) start(ctx context.Context, opts StartOptions) (_ Member, isClone bool, _ error) {
	t.mu.Lock()
	seed, memory := t.seed, t.memory
	if t.cloneTime > t.coldTime {
		seed = nil
	}
	opts.IsFirst = t.coldStarts == 0
	t.mu.Unlock()

	if opts.IsEvictable { // without room, the member would only be evicted again
		if err := t.Budget.CheckRoomToStart(memory); err != nil {
			return nil, false, err
		}
	}
	if seed != nil {
		member, err := t.startClone(ctx, seed, opts)
		if err == nil {
			return member, true, nil
		}
		if ctx.Err() != nil || errors.Is(err, errs.ErrOverBudget) || errors.Is(err, capacity.ErrYielded) {
			return nil, false, err
		}
		t.Logger.Warn("a pool cannot use its snapshot, and starts members afresh", "error", err)
		t.removeSeed()
	}
	member, err := t.startCold(ctx, opts)
	return member, false, err
}

func (t *template) startClone(ctx context.Context, seed Seed, opts StartOptions) (Member, error) {
	member, err := seed.Clone(ctx, opts)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.cloneTime == 0 || member.BootTime() < t.cloneTime {
		t.cloneTime = member.BootTime()
	}
	return member, nil
}

func (t *template) startCold(ctx context.Context, opts StartOptions) (Member, error) {
	member, err := t.Launcher.Start(ctx, opts)
	if err != nil {
		return nil, err
	}
	began := time.Now()
	if err := t.warmUp(ctx, member); err != nil {
		return nil, errors.Join(err, member.Discard(errRetired))
	}
	t.noteColdStart(member.BootTime(), time.Since(began))
	if opts.IsEvictable && t.beginSeeding() { // a claim does not wait for a seed
		t.takeSeed(ctx, member)
	}
	if err := member.Disconnect(ctx); err != nil {
		return nil, errors.Join(err, member.Discard(errRetired))
	}
	return member, nil
}

// warmUp ends the member if ctx ends. It notes the member's memory either way, since
// a member that was evicted for its size must not be started again at once.
func (t *template) warmUp(ctx context.Context, member Member) error {
	noteMemory := sync.OnceFunc(func() {
		memory := member.Memory()
		t.mu.Lock()
		defer t.mu.Unlock()
		t.memory = memory
	})
	defer noteMemory()
	defer context.AfterFunc(ctx, func() {
		noteMemory()
		member.End(errRetired)
	})()
	err := member.WarmUp(ctx)
	return cmp.Or(context.Cause(ctx), err)
}

func (t *template) noteColdStart(boot, warmUp time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.coldStarts++
	switch t.coldStarts {
	case 1: // this boot may have pulled an image
		t.coldTime = warmUp
	case 2:
		t.coldTime = boot + warmUp
	default:
		t.coldTime = min(t.coldTime, boot+warmUp)
	}
}

// beginSeeding reports whether the caller is to take the seed.
func (t *template) beginSeeding() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	isWorthIt := t.HasWarmUp || t.coldTime > slowBoot
	if !t.MayClone || !isWorthIt || t.isSeeding || t.hasTriedSeed {
		return false
	}
	t.isSeeding = true
	return true
}

func (t *template) takeSeed(ctx context.Context, member Member) {
	seed, err := member.TakeSeed(ctx)
	wasInterrupted := err != nil && ctx.Err() != nil
	if err != nil && !wasInterrupted {
		t.Logger.Warn("a pool cannot take a snapshot, and starts members afresh", "error", err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.seed = seed
	t.isSeeding = false
	t.hasTriedSeed = !wasInterrupted
}

func (t *template) removeSeed() {
	t.mu.Lock()
	seed := t.seed
	t.seed = nil
	t.mu.Unlock()
	if seed == nil {
		return
	}
	if err := seed.Remove(t.current); err != nil {
		t.Logger.Warn("cannot remove a pool's snapshot", "error", err)
	}
}

// cleanUp waits for the users of a template that has been retired, and then removes its seed.
func (t *template) cleanUp() {
	t.users.Wait()
	t.removeSeed()
}
