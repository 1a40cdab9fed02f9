package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/hostmem"
	"github.com/sandbox/sandbox/internal/ledger"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

const (
	// startCost is the memory that a sandbox is taken to need in order to start.
	startCost = 32 << 20
	// fastestGrowth, in bytes a second, decides how soon to look again.
	fastestGrowth = 8 << 30
	shortestLook  = 5 * time.Millisecond
	longestLook   = time.Second
)

// A gauge holds the last measure of the memory that is really in use. Limits alone
// do not bound that: they may be overcommitted, and other programs use the host too.
type gauge struct {
	mu sync.Mutex
	// stale is when the measure must be taken again.
	stale time.Time
	// hasWeighed says that the sandboxes were measured, and not the host alone.
	hasWeighed  bool
	room, total int64
	// victim is the sandbox to end, or nil if that is not needed or would not help.
	victim *box

	// imaging is the bytes that memory snapshots in progress may take.
	imaging int64
	imaged  wake.Cond
}

// hostRoom leaves a reserve.
func hostRoom() (room, total int64) {
	total, available := hostmem.Read()
	if total == 0 {
		return math.MaxInt64 / 2, 0
	}
	return available - min(max(total/32, 128<<20), 1<<30), total
}

func (b *box) isLeaving() bool { return b.lifetime.Err() != nil || b.isReplaced.Load() }

// mayExceed reports whether their limits let the sandboxes use more than the budget.
func mayExceed(boxes []*box, budget int64) bool {
	var promised int64
	for _, b := range boxes {
		if !b.isLeaving() {
			promised += cmp.Or(b.limits().Memory, budget+1)
		}
		if budget > 0 && promised > budget {
			return true
		}
	}
	return false
}

// measure is called with the gauge's lock.
func (s *shared) measure(now time.Time) {
	g, boxes, budget := &s.gauge, s.boxes(), s.cfg.Budget.Memory
	if now.Before(g.stale) && (g.hasWeighed || s.ledger.Taken()[ledger.Memory] <= budget || budget == 0) {
		return
	}
	g.room, g.total = hostRoom()
	g.victim, g.hasWeighed = nil, s.ledger.Taken()[ledger.Memory] > budget
	if isOvercommitted := mayExceed(boxes, budget); isOvercommitted || g.room < 0 {
		w := weigh(boxes)
		helps := w.most > 2*startCost
		if g.room += w.leaving; isOvercommitted && budget-w.used < g.room {
			g.room, g.total, helps = budget-w.used, budget, true
		}
		if helps && g.room+w.spare < 0 {
			g.victim = w.largest
		}
	}
	pause := time.Duration(min(float64(g.room)/fastestGrowth, longestLook.Seconds()) * float64(time.Second))
	g.stale = now.Add(max(pause, shortestLook, 4*time.Since(now)))
}

// A weight is in bytes. Spare is the part of used that pools' members have, and largest is none of those.
type weight struct {
	used, spare, leaving, most int64
	largest                    *box
}

func weigh(boxes []*box) (w weight) {
	for _, b := range boxes {
		bytes := b.measure().Memory
		if limit := b.limits().Memory; b.isFrozen.Load() && limit > 0 {
			bytes = min(bytes, limit) // the rest is a memory snapshot on its way out
		}
		switch {
		case b.isLeaving():
			w.leaving += bytes
			continue
		case b.share.IsSpare():
			w.spare += bytes
		case bytes > w.most:
			w.most, w.largest = bytes, b
		}
		w.used += bytes
	}
	return w
}

// checkRoom refuses a sandbox whose limits would fit, if there is no memory to start it in.
func (s *shared) checkRoom(starting int) error {
	return s.needRoom(startCost, int64(starting)*startCost)
}

func (s *shared) needRoom(bytes, spokenFor int64) error {
	g := &s.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	if s.measure(time.Now()); g.room-spokenFor < bytes {
		return &BudgetError{memoryInUse, float64(bytes), float64(max(0, g.room-spokenFor)), float64(g.total)}
	}
	return nil
}

// relievePressure ends a sandbox before the kernel has to choose a process, and says when to look again.
func (s *shared) relievePressure(now time.Time) time.Time {
	g := &s.gauge
	g.mu.Lock()
	s.measure(now)
	isShort, victim, next := g.room < 0, g.victim, g.stale
	g.victim = nil // one for each measure
	g.mu.Unlock()
	if isShort {
		s.ledger.Recall()
		s.dropWarmCopies()
	}
	if victim != nil {
		victim.destroy(fmt.Errorf("%w: the host or the budget had none left, and it used the most", ErrOutOfMemory))
	}
	return next
}

// reserveImage waits until the host has room for a memory snapshot beside the others in progress.
func (s *shared) reserveImage(ctx context.Context, bytes int64) (release func(), _ error) {
	g := &s.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	for room, total := hostRoom(); room-g.imaging < bytes; room, total = hostRoom() {
		if g.imaging == 0 {
			return nil, &BudgetError{memoryInUse, float64(bytes), float64(max(0, room)), float64(total)}
		}
		if err := g.imaged.Wait(ctx, &g.mu); err != nil {
			return nil, err
		}
	}
	g.imaging += bytes
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.imaging -= bytes
		g.imaged.Broadcast()
	}, nil
}
