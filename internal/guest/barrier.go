//go:build linux

package guest

import (
	"context"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/sys/wake"
)

// A freezeBarrier makes the host's changes, which are new commands and writes to files, wait while the guest is frozen.
// The zero value is open.
type freezeBarrier struct {
	// mu guards all the fields below.
	mu       sync.Mutex
	changed  wake.Cond
	isClosed bool
	active   int // the calls of run that are acting now
	// firstRun is when run first acted, or zero. The guest had changed no file before.
	firstRun time.Time
}

// run waits until the barrier is open, and then calls act.
func (g *freezeBarrier) run(ctx context.Context, act func() error) error {
	if err := g.enter(ctx); err != nil {
		return err
	}
	defer g.update(func() { g.active-- })
	return act()
}

func (g *freezeBarrier) enter(ctx context.Context) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.isClosed {
		if err := g.changed.Wait(ctx, &g.mu); err != nil {
			return err
		}
		// A call that waited here is in the memory snapshot, and must not act again in each clone. There its ctx has
		// ended with the old session, but the thaw may have woken it first.
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	g.active++
	if g.firstRun.IsZero() {
		g.firstRun = time.Now()
	}
	return nil
}

// isBeforeAnyChange reports whether a file whose change time is t must be as the guest got it.
func (g *freezeBarrier) isBeforeAnyChange(t time.Time) bool {
	const fileClockLag = 20 * time.Millisecond
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.firstRun.IsZero() || t.Before(g.firstRun.Add(-fileClockLag))
}

// close makes later calls of run wait, and waits for those that are acting. The barrier stays closed even if ctx ends.
func (g *freezeBarrier) close(ctx context.Context) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.isClosed = true
	for g.active > 0 {
		if err := g.changed.Wait(ctx, &g.mu); err != nil {
			return err
		}
	}
	return nil
}

func (g *freezeBarrier) open() { g.update(func() { g.isClosed = false }) }

// update calls change under g.mu, and wakes all who wait.
func (g *freezeBarrier) update(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
	g.changed.Broadcast()
}
