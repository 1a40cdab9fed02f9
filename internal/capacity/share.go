package capacity

import (
	"context"
	"slices"

	"github.com/sandbox/sandbox/provider"
)

// A Share is one sandbox's part of a Budget. It is safe for concurrent use.
type Share struct {
	budget   *Budget
	evict    func()
	isRemote bool

	// budget.mu guards these.
	amount                amount
	isEvicted, hasStarted bool
}

// update runs change under the budget's lock, and has waiting requests look again.
func (s *Share) update(change func(*Budget)) {
	s.budget.mu.Lock()
	defer s.budget.mu.Unlock()
	change(s.budget)
	s.budget.changed.Broadcast()
}

// Track has the budget measure the share's sandbox from now on.
func (s *Share) Track(w Workload) {
	s.update(func(b *Budget) { b.started[s] = w })
	s.budget.gauge.request()
}

// MarkStarted says that the share's sandbox has started, or never will. It may be called more than once.
func (s *Share) MarkStarted() {
	s.update(func(b *Budget) {
		if !s.hasStarted {
			s.hasStarted = true
			b.starting--
		}
	})
}

// MakeFirm makes an evictable share a firm one. It reports false if the share has been evicted.
func (s *Share) MakeFirm() (isKept bool) {
	s.update(func(b *Budget) {
		isKept = !s.isEvicted
		if isKept {
			b.removeEvictableLocked(s)
		}
	})
	return isKept
}

func (b *Budget) removeEvictableLocked(s *Share) {
	b.evictable = slices.DeleteFunc(b.evictable, func(other *Share) bool { return other == s })
}

// Resize calls apply, which is to give the sandbox new limits, if the budget has room for them. The share
// covers both the old limits and the new while apply runs, and then those that are in force.
func (s *Share) Resize(ctx context.Context, limits provider.Limits, apply func() error) error {
	want := amountOf(limits, s.isRemote)
	had, err := s.grow(ctx, want)
	if err != nil {
		return err
	}
	if err := apply(); err != nil {
		s.shrink(had)
		return err
	}
	s.shrink(want)
	s.budget.gauge.request()
	return nil
}

// grow raises the share to cover want too, and returns what it was.
func (s *Share) grow(ctx context.Context, want amount) (had amount, _ error) {
	s.budget.mu.Lock()
	defer s.budget.mu.Unlock()
	had = s.amount
	more := amount{memory: max(0, want.memory-had.memory), milliCPUs: max(0, want.milliCPUs-had.milliCPUs)}
	if more == (amount{}) {
		return had, nil
	}
	if err := s.budget.takeLocked(ctx, more, Immediate); err != nil {
		return had, err
	}
	s.amount = s.amount.plus(more)
	return had, nil
}

func (s *Share) shrink(to amount) {
	s.update(func(b *Budget) {
		b.taken = b.taken.minus(s.amount).plus(to)
		s.amount = to
	})
}

// Release gives all of the share back.
func (s *Share) Release() {
	s.MarkStarted()
	s.update(func(b *Budget) {
		b.taken = b.taken.minus(s.amount)
		s.amount = amount{}
		b.removeEvictableLocked(s)
		delete(b.started, s)
	})
}
