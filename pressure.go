package sandbox

import (
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/hostmem"
	"github.com/sandbox/sandbox/internal/ledger"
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
	stale       time.Time
	room, total int64
	// largest is the sandbox to end if room is negative, or nil if that would not help.
	largest *box
}

// measure is called with the gauge's lock.
func (s *shared) measure(now time.Time, promised int64) {
	g := &s.gauge
	if now.Before(g.stale) {
		return
	}
	total, available := hostmem.Read()
	g.room, g.total, g.largest = available-min(max(total/32, 128<<20), 1<<30), total, nil
	if total == 0 {
		g.room = math.MaxInt64 / 2
	}
	boxes, budget := s.boxes(), s.cfg.Budget.Memory
	mayExceed := budget > 0 && promised > budget
	for _, b := range boxes {
		mayExceed = mayExceed || budget > 0 && b.limits().Memory == 0
	}
	if mayExceed || g.room < 0 {
		used, leaving, most, largest := weigh(boxes)
		if g.room += leaving; most > 2*startCost {
			g.largest = largest
		}
		if mayExceed && budget-used < g.room {
			g.room, g.total, g.largest = budget-used, budget, largest
		}
	}
	pause := time.Duration(min(float64(g.room)/fastestGrowth, longestLook.Seconds()) * float64(time.Second))
	g.stale = now.Add(max(pause, shortestLook, 4*time.Since(now)))
}

func weigh(boxes []*box) (used, leaving, most int64, largest *box) {
	for _, b := range boxes {
		bytes := b.measure().Memory
		if limit := b.limits().Memory; b.isFrozen.Load() && limit > 0 {
			bytes = min(bytes, limit) // the rest is a memory snapshot on its way out
		}
		if b.lifetime.Err() != nil {
			leaving += bytes
		} else if used += bytes; bytes > most {
			most, largest = bytes, b
		}
	}
	return used, leaving, most, largest
}

// checkRoom refuses a sandbox whose limits would fit, if there is no memory to start it in.
func (s *shared) checkRoom(taken ledger.Amount, starting int) error {
	g := &s.gauge
	g.mu.Lock()
	defer g.mu.Unlock()
	s.measure(time.Now(), taken[ledger.Memory])
	if free := g.room - int64(starting)*startCost; free < startCost {
		return &BudgetError{memoryInUse, startCost, float64(max(0, free)), float64(g.total)}
	}
	return nil
}

// relievePressure ends a sandbox before the kernel has to choose a process, and says when to look again.
func (s *shared) relievePressure(now time.Time) time.Time {
	promised, g := s.ledger.Taken()[ledger.Memory], &s.gauge
	g.mu.Lock()
	s.measure(now, promised)
	isShort, largest, next := g.room < 0, g.largest, g.stale
	g.largest = nil // one for each measure
	g.mu.Unlock()
	// An idle member is the cheaper loss, but too small a one to stop what grows fast.
	if isShort && (!s.ledger.Recall() || largest != nil && largest.measure().Memory > 2*startCost) && largest != nil {
		largest.destroy(fmt.Errorf("%w: the host or the budget had none left, and it used the most", ErrOutOfMemory))
	}
	return next
}
