package egress

import (
	"context"
	"sync"
)

// A tokenBudget counts what a gateway's model calls have cost, and what those in progress may.
type tokenBudget struct {
	mu             sync.Mutex
	used, reserved int64
	// settled, if anyone waits, is closed when a call ends.
	settled chan struct{}
}

// reserve has a call wait while those in progress could use up the budget. So
// however many are made at once, only about one takes the total past the limit.
func (b *tokenBudget) reserve(ctx context.Context, tokens int64, limit func() int64) bool {
	for {
		b.mu.Lock()
		most := limit()
		isSpent, fits := most > 0 && b.used >= most, most == 0 || b.used+b.reserved < most
		if fits {
			b.reserved += tokens
		} else if b.settled == nil {
			b.settled = make(chan struct{})
		}
		settled := b.settled
		b.mu.Unlock()
		if fits || isSpent {
			return fits
		}
		select {
		case <-settled:
		case <-ctx.Done():
			return false
		}
	}
}

func (b *tokenBudget) settle(reserved, used int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.reserved, b.used = b.reserved-reserved, b.used+used; b.settled != nil {
		close(b.settled)
		b.settled = nil
	}
}
