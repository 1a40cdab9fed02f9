package egress

import (
	"context"
	"sync"
	"sync/atomic"
)

// A tokenBudget counts what a gateway's model calls have cost, and what those in progress may.
type tokenBudget struct {
	// modelHosts holds the hosts that have answered a model call. silentModels holds each host and model whose stream
	// has ended without a count.
	modelHosts, silentModels learnedSet
	// hasExcused is for [modelCall.isExcused].
	hasExcused atomic.Bool

	mu             sync.Mutex // guards the fields below
	used, reserved int64
	// settled, unless nil, is closed when the next call ends.
	settled chan struct{}
}

// reserve sets tokens aside for a call. It waits while the calls in progress could use up the budget, so that
// however many calls are made at once, only about one takes the total past the limit. It returns false if the
// budget is spent or ctx ends.
func (b *tokenBudget) reserve(ctx context.Context, tokens int64, limit func() int64) bool {
	for {
		b.mu.Lock()
		most := limit()
		isSpent := most > 0 && b.used >= most
		fits := most == 0 || b.used+b.reserved < most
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

// settle replaces a call's reservation with what the call used, and wakes the calls that wait.
func (b *tokenBudget) settle(reserved, used int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.reserved -= reserved
	b.used += used
	if b.settled != nil {
		close(b.settled)
		b.settled = nil
	}
}
