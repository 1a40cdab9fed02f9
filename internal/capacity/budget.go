// Package capacity holds a manager's sandboxes to its budget, in two ways.
//
// Each sandbox takes a [Share] for its limits before it starts, and the shares may add up to only so much.
// Limits may be overcommitted, though, and other programs use the host too. So [Budget.Watch] also
// measures the memory that is really in use, and ends the largest sandbox before the kernel has to choose.
package capacity

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

// Options are a Budget's bounds. A zero bound is none.
type Options struct {
	Sandboxes int
	Memory    int64
	CPUs      float64
	// Overcommit is how many times Memory and CPUs the limits may add up to.
	Overcommit float64

	// Refusal makes the error for a shortage. The amounts are counts, or bytes.
	Refusal func(resource string, asked, free, total float64) error
	// OnShortage is called when memory has run short, to free what is only cached.
	OnShortage func()
}

// The resources that [Options.Refusal] names.
const (
	Sandboxes   = "sandboxes"
	Memory      = "memory"
	CPUs        = "CPUs"
	MemoryInUse = "memory in use"
)

// An amount is so much of each resource that is shared out.
type amount struct{ sandboxes, memory, milliCPUs int64 }

func (a amount) plus(b amount) amount {
	return amount{a.sandboxes + b.sandboxes, a.memory + b.memory, a.milliCPUs + b.milliCPUs}
}

func (a amount) minus(b amount) amount {
	return amount{a.sandboxes - b.sandboxes, a.memory - b.memory, a.milliCPUs - b.milliCPUs}
}

// amountOf counts a limit that is not enforced as the default. A remote sandbox takes nothing of this host.
func amountOf(enforced provider.Limits, isRemote bool) amount {
	if isRemote {
		return amount{sandboxes: 1}
	}
	limits := description.LimitsOr(enforced, description.DefaultLimits())
	return amount{sandboxes: 1, memory: limits.Memory, milliCPUs: int64(limits.CPUs * 1000)}
}

// A Priority is what a request for a share does when there is no room.
type Priority int

// The priorities.
const (
	// Immediate evicts evictable shares, and otherwise fails.
	Immediate Priority = iota
	// Queued is like Immediate, but waits, in order, where that would fail.
	Queued
	// Evictable is for a pool's idle member. It fails, also while any other request is pending, and can be evicted.
	Evictable
	// Forced goes over the budget. It is for a sandbox that replaces another.
	Forced
)

// ErrYielded is the refusal of an evictable share while other requests are pending.
var ErrYielded = errors.New("capacity: other sandboxes are waiting for room")

// recheckInterval is how often a request that waits measures the host again.
const recheckInterval = 100 * time.Millisecond

// A Budget is safe for concurrent use.
type Budget struct {
	opts  Options
	total amount
	gauge gauge
	// queue is held by the first of the Queued requests.
	queue chan struct{}

	// mu guards the rest, and the fields of each Share.
	mu      sync.Mutex
	changed wake.Cond
	taken   amount
	// evictable lists the shares that can be evicted, oldest first.
	evictable []*Share
	// started holds the shares whose sandboxes run.
	started map[*Share]Workload
	// pending counts the requests that are not Evictable and have no answer yet.
	pending int
	// starting counts the shares that are not yet started, whose memory cannot be measured.
	starting int
}

// New returns a Budget of which nothing is taken.
func New(opts Options) *Budget {
	overcommitted := func(bound float64) int64 { return int64(math.Ceil(min(bound*opts.Overcommit, 1<<62))) }
	return &Budget{
		opts:    opts,
		total:   amount{int64(opts.Sandboxes), overcommitted(float64(opts.Memory)), overcommitted(opts.CPUs * 1000)},
		gauge:   gauge{wanted: make(chan struct{}, 1)},
		queue:   make(chan struct{}, 1),
		started: map[*Share]Workload{},
	}
}

// A Request asks for one sandbox's share.
type Request struct {
	Limits   provider.Limits
	IsRemote bool
	Priority Priority
	// Evict asks the holder of an Evictable share to release it. It must not block.
	Evict func()
}

// Take returns a share, which must be released.
func (b *Budget) Take(ctx context.Context, req Request) (*Share, error) {
	want := amountOf(req.Limits, req.IsRemote)
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.takeLocked(ctx, want, req.Priority); err != nil {
		return nil, err
	}
	s := &Share{budget: b, evict: req.Evict, isRemote: req.IsRemote, amount: want}
	b.starting++
	if req.Priority == Evictable {
		b.evictable = append(b.evictable, s)
	}
	return s, nil
}

// takeLocked adds want to b.taken once there is room. It releases b.mu while it waits.
func (b *Budget) takeLocked(ctx context.Context, want amount, priority Priority) error {
	if priority == Evictable && b.pending > 0 {
		return ErrYielded
	}
	if priority != Evictable {
		b.pending++
		defer func() { b.pending-- }()
	}
	if priority == Queued && b.shortage(amount{}, want) != nil {
		priority = Immediate // no wait would help
	}
	if priority == Queued {
		if !b.joinQueueLocked(ctx) {
			return interrupted(ctx, b.shortage(b.taken, want))
		}
		defer func() { <-b.queue }()
	}
	if priority != Forced {
		if err := b.awaitRoomLocked(ctx, want, priority); err != nil {
			return err
		}
	}
	b.taken = b.taken.plus(want)
	return nil
}

// interrupted returns the error of a wait that ctx has ended. refusal may be nil.
func interrupted(ctx context.Context, refusal error) error {
	if refusal == nil {
		return context.Cause(ctx)
	}
	return errs.Wrap(context.Cause(ctx), refusal)
}

// joinQueueLocked reports false if ctx ends before the request is the first in the queue.
func (b *Budget) joinQueueLocked(ctx context.Context) bool {
	b.mu.Unlock()
	defer b.mu.Lock()
	select {
	case b.queue <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (b *Budget) awaitRoomLocked(ctx context.Context, want amount, priority Priority) error {
	for {
		refusal := b.refusalLocked(want)
		if refusal == nil || priority == Evictable {
			return refusal
		}
		isRoomComing := b.evictForLocked(want)
		if priority == Immediate && !isRoomComing {
			return refusal
		}
		recheck, cancel := context.WithTimeout(ctx, recheckInterval)
		_ = b.changed.Wait(recheck, &b.mu) // either way it is time to look again
		cancel()
		if ctx.Err() != nil {
			return interrupted(ctx, refusal)
		}
	}
}

// refusalLocked returns nil if want fits now, both by limits and by the memory in use.
// It releases b.mu for the measurement, which may be slow.
func (b *Budget) refusalLocked(want amount) error {
	if err := b.shortage(b.taken, want); err != nil || want.memory == 0 {
		return err
	}
	reserved := int64(b.starting) * startCost
	b.mu.Unlock()
	err := b.checkRoom(startCost, reserved)
	b.mu.Lock()
	return cmp.Or(b.shortage(b.taken, want), err)
}

// shortage returns nil if want fits beside taken.
func (b *Budget) shortage(taken, want amount) error {
	free := b.total.minus(taken)
	for _, r := range []struct {
		name              string
		want, free, total int64
		unit              float64
	}{
		{Sandboxes, want.sandboxes, free.sandboxes, b.total.sandboxes, 1},
		{Memory, want.memory, free.memory, b.total.memory, 1},
		{CPUs, want.milliCPUs, free.milliCPUs, b.total.milliCPUs, 1000},
	} {
		if r.total > 0 && r.want > 0 && r.want > r.free {
			inUnits := func(n int64) float64 { return float64(n) / r.unit }
			return b.opts.Refusal(r.name, inUnits(r.want), inUnits(max(0, r.free)), inUnits(r.total))
		}
	}
	return nil
}

// evictForLocked evicts an evictable share if want would fit without them all, and reports whether it did.
func (b *Budget) evictForLocked(want amount) bool {
	firm := b.taken
	for _, s := range b.evictable {
		firm = firm.minus(s.amount)
	}
	if b.shortage(firm, want) != nil {
		return false
	}
	return b.evictOldestLocked()
}

// evictOldestLocked reports whether there is an evictable share, which is then on its way back.
func (b *Budget) evictOldestLocked() bool {
	if len(b.evictable) == 0 {
		return false
	}
	if oldest := b.evictable[0]; !oldest.isEvicted {
		oldest.isEvicted = true
		oldest.evict()
	}
	return true
}

// PromisedMemory returns the sum of the shares' memory limits.
func (b *Budget) PromisedMemory() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.taken.memory
}
