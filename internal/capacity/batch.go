package capacity

import (
	"context"
	"sync"
)

// A Batch gives shares to several requests together, or to none of them. So two groups cannot each hold half of what
// they need, and wait for the rest.
type Batch struct {
	budget *Budget
	size   int
	// onAdmit runs once the shares are taken, before any request has its own.
	onAdmit func()

	mu     sync.Mutex // guards shares and hasFailed
	shares []*Share
	// hasFailed says that a request has given up before the last came.
	hasFailed bool

	// decided is closed once err is set.
	decided chan struct{}
	err     error
}

// NewBatch returns a batch for so many requests. It calls onAdmit if they get their shares, before any goes on.
func (b *Budget) NewBatch(size int, onAdmit func()) *Batch {
	return &Batch{budget: b, size: size, onAdmit: onAdmit, decided: make(chan struct{})}
}

// Take is like [Budget.Take], once all the requests have come. They must have one priority, which is not Evictable,
// and contexts that end together.
func (t *Batch) Take(ctx context.Context, req Request) (*Share, error) {
	s := &Share{budget: t.budget, isRemote: req.IsRemote, amount: amountOf(req.Limits, req.IsRemote)}
	t.mu.Lock()
	t.shares = append(t.shares, s)
	isLast := len(t.shares) == t.size && !t.hasFailed
	t.mu.Unlock()
	if isLast {
		t.err = t.takeAll(ctx, req.Priority)
		if t.err == nil {
			t.onAdmit()
		}
		close(t.decided)
	}
	select {
	case <-t.decided:
	case <-ctx.Done():
		if t.giveUp() {
			return nil, context.Cause(ctx)
		}
		<-t.decided
	}
	if t.err != nil {
		return nil, t.err
	}
	return s, nil
}

// giveUp reports false if the last request has come already, and may have taken a share for the caller.
func (t *Batch) giveUp() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.hasFailed = t.hasFailed || len(t.shares) < t.size
	return t.hasFailed
}

func (t *Batch) takeAll(ctx context.Context, priority Priority) error {
	var sum amount
	for _, s := range t.shares {
		sum = sum.plus(s.amount)
	}
	b := t.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.takeLocked(ctx, sum, priority); err != nil {
		return err
	}
	b.starting += t.size
	return nil
}
