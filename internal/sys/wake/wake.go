// Package wake provides waits that a context can end.
package wake

import (
	"context"
	"sync"
	"time"
)

// A Cond is like a [sync.Cond] whose wait a context can end. It is guarded by the lock that guards the
// condition. Its zero value is ready for use.
type Cond struct{ changed chan struct{} }

// Wait unlocks held until the next Broadcast or the end of ctx, and then locks it again.
func (c *Cond) Wait(ctx context.Context, held sync.Locker) error {
	if c.changed == nil {
		c.changed = make(chan struct{})
	}
	changed := c.changed
	held.Unlock()
	defer held.Lock()
	select {
	case <-changed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Broadcast wakes all who wait. The caller holds the lock.
func (c *Cond) Broadcast() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

// Sleep sleeps, and reports whether it did so for the whole pause.
func Sleep(ctx context.Context, pause time.Duration) (isWhole bool) {
	select {
	case <-time.After(pause):
		return true
	case <-ctx.Done():
		return false
	}
}
