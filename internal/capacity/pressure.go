package capacity

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

const (
	// startCost is the memory that a sandbox is taken to need in order to start.
	startCost = 32 << 20
	// fastestGrowth, in bytes a second, decides how soon to measure again.
	fastestGrowth = 8 << 30
	// These bound the time between measurements.
	shortestInterval = 5 * time.Millisecond
	longestInterval  = time.Second
)

// A Workload is a running sandbox, as the budget sees it.
type Workload interface {
	// Memory returns the bytes that it uses.
	Memory() int64
	// MemoryLimit is zero if it has none.
	MemoryLimit() int64
	// IsLeaving reports whether its memory is about to be freed.
	IsLeaving() bool
	// Fail ends it.
	Fail(cause error)
}

// A gauge holds the last measurement of the memory that is really in use.
type gauge struct {
	// wanted wakes Budget.Watch.
	wanted chan struct{}

	// mu guards the rest. It is taken before Budget.mu.
	mu sync.Mutex
	// expires is when the measurement must be taken again.
	expires time.Time
	// wasOvercommitted says that the limits added up to more than the budget at the time.
	wasOvercommitted bool
	// room is the bytes that are free of total, in the host or the budget, whichever has less. It may be negative.
	room, total int64
	// victim is the sandbox to end, or nil if that is not needed or would not help.
	victim Workload

	// reserved is the bytes that memory snapshots in progress may take, and unreserved tells when that has sunk.
	reserved   int64
	unreserved wake.Cond
}

func (g *gauge) request() {
	select {
	case g.wanted <- struct{}{}:
	default:
	}
}

// Watch relieves memory pressure until ctx ends. It measures nothing while no sandbox runs.
func (b *Budget) Watch(ctx context.Context) {
	var due <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-b.gauge.wanted:
		case <-due:
		}
		due = nil
		if len(b.workloads()) > 0 {
			due = time.After(time.Until(b.relievePressure()))
		}
	}
}

// relievePressure frees memory if there is too little, and returns when to measure again.
func (b *Budget) relievePressure() time.Time {
	g := &b.gauge
	g.mu.Lock()
	b.measureLocked()
	isShort, victim, next := g.room < 0, g.victim, g.expires
	g.victim = nil // one for each measurement
	g.mu.Unlock()

	if isShort {
		b.mu.Lock()
		b.evictOldestLocked()
		b.mu.Unlock()
		b.opts.OnShortage()
	}
	if victim != nil {
		const why = "the host or the budget had none left, and this sandbox used the most"
		victim.Fail(fmt.Errorf("%w: %s", provider.ErrOutOfMemory, why))
	}
	return next
}

// A trackedWorkload says too whether its share can be evicted.
type trackedWorkload struct {
	Workload
	isEvictable bool
}

func (b *Budget) workloads() (all []trackedWorkload) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for s, w := range b.started {
		all = append(all, trackedWorkload{w, slices.Contains(b.evictable, s)})
	}
	return all
}

// measureLocked brings the gauge up to date. It needs gauge.mu.
func (b *Budget) measureLocked() {
	g, began, budget := &b.gauge, time.Now(), b.opts.Memory
	isOvercommitted := budget > 0 && b.PromisedMemory() > budget
	if began.Before(g.expires) && (g.wasOvercommitted || !isOvercommitted) {
		return
	}
	g.wasOvercommitted = isOvercommitted
	g.room, g.total = hostRoom()
	g.victim = nil

	// Each sandbox is measured only if the sandboxes could be what is short of room.
	workloads := b.workloads()
	mayExceed := mayExceed(workloads, budget)
	if mayExceed || g.room < 0 {
		u := usageOf(workloads)
		g.room += u.leaving
		endingHelps := u.most > 2*startCost
		if mayExceed && budget-u.used < g.room {
			g.room, g.total = budget-u.used, budget
			endingHelps = true
		}
		if endingHelps && g.room+u.evictable < 0 {
			g.victim = u.largest
		}
	}
	seconds := min(float64(g.room)/fastestGrowth, longestInterval.Seconds())
	interval := time.Duration(seconds * float64(time.Second))
	g.expires = began.Add(max(interval, shortestInterval, 4*time.Since(began)))
}

// mayExceed reports whether their limits let the workloads use more than the budget.
func mayExceed(workloads []trackedWorkload, budget int64) bool {
	if budget == 0 {
		return false
	}
	var promised int64
	for _, w := range workloads {
		if !w.IsLeaving() {
			promised += cmp.Or(w.MemoryLimit(), budget+1)
		}
		if promised > budget {
			return true
		}
	}
	return false
}

// A usage is the bytes of memory that workloads use.
type usage struct {
	// used is for those that stay, evictable is the part of it that pools' members have, and leaving is for the others.
	used, evictable, leaving int64
	// largest, which is no pool's member, uses most.
	largest Workload
	most    int64
}

func usageOf(workloads []trackedWorkload) (u usage) {
	for _, w := range workloads {
		bytes := w.Memory()
		switch {
		case w.IsLeaving():
			u.leaving += bytes
			continue
		case w.isEvictable:
			u.evictable += bytes
		case bytes > u.most:
			u.largest, u.most = w.Workload, bytes
		}
		u.used += bytes
	}
	return u
}

// CheckRoomToStart refuses a sandbox that will use so many bytes, if the memory in use leaves no room for that.
func (b *Budget) CheckRoomToStart(bytes int64) error { return b.checkRoom(bytes+startCost, 0) }

// checkRoom refuses unless bytes are free beside those that are reserved.
func (b *Budget) checkRoom(bytes, reserved int64) error {
	g := &b.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	b.measureLocked()
	if free := g.room - reserved; free < bytes {
		return b.opts.Refusal(MemoryInUse, float64(bytes), float64(max(0, free)), float64(g.total))
	}
	return nil
}

// ReserveForSnapshot waits until the host has room for a memory snapshot beside the others in progress.
func (b *Budget) ReserveForSnapshot(ctx context.Context, bytes int64) (release func(), _ error) {
	g := &b.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	for {
		room, total := hostRoom()
		if room-g.reserved >= bytes {
			break
		}
		if g.reserved == 0 {
			return nil, b.opts.Refusal(MemoryInUse, float64(bytes), float64(max(0, room)), float64(total))
		}
		if err := g.unreserved.Wait(ctx, &g.mu); err != nil {
			return nil, err
		}
	}
	g.reserved += bytes
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.reserved -= bytes
		g.unreserved.Broadcast()
	}, nil
}
