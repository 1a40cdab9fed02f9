// Package ledger shares out a fixed capacity. Those who wait are served in order,
// and what is held only in case it is wanted gives way to all others.
package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/sys/wake"
)

// A Resource indexes an [Amount].
type Resource int

// The resources.
const (
	Sandboxes Resource = iota
	Memory
	MilliCPUs
	resources
)

// An Amount is so much of each resource.
type Amount [resources]int64

func (a Amount) plus(sign int64, b Amount) Amount {
	for r := range a {
		a[r] += sign * b[r]
	}
	return a
}

// A Manner is what a request does when there is no room.
type Manner int

// The manners.
const (
	// Now takes room from spare shares, and otherwise fails.
	Now Manner = iota
	// Patient waits where Now would fail.
	Patient
	// Spare fails, and also while anybody else is asking.
	Spare
	// Forced goes over the capacity.
	Forced
)

// A Shortage is a refusal.
type Shortage struct {
	Resource           Resource
	Asked, Free, Total int64
}

func (s *Shortage) Error() string { return fmt.Sprintf("%d asked, and %d free", s.Asked, s.Free) }

// ErrYielded is the refusal of a spare share while others are asking.
var ErrYielded = errors.New("others are waiting for room")

// recheck is how often a request that waits asks Ledger.Check again.
const recheck = 100 * time.Millisecond

// A Ledger is safe for concurrent use.
type Ledger struct {
	capacity Amount
	check    func(starting int) error
	queue    chan struct{} // held by the first of those who wait

	mu       sync.Mutex
	changed  wake.Cond
	taken    Amount
	spare    []*Share // oldest first
	asking   int
	starting int
}

// New returns a ledger in which a capacity of zero is no bound. Check can refuse
// what would fit; it is told how many shares have not yet [Share.Settled].
func New(capacity Amount, check func(starting int) error) *Ledger {
	return &Ledger{capacity: capacity, check: check, queue: make(chan struct{}, 1)}
}

// A Share is a part of the capacity.
type Share struct {
	ledger *Ledger
	// giveWay asks a spare share's holder to release it.
	giveWay func()

	// The ledger's lock guards these.
	amount                Amount
	isRecalled, isSettled bool
}

// Take returns a share. A spare one needs giveWay, which must not block.
func (l *Ledger) Take(ctx context.Context, want Amount, manner Manner, giveWay func()) (*Share, error) {
	s := &Share{ledger: l, giveWay: giveWay}
	if err := l.await(ctx, want, manner, func() {
		s.amount, l.starting = want, l.starting+1
		if manner == Spare {
			l.spare = append(l.spare, s)
		}
	}); err != nil {
		return nil, err
	}
	return s, nil
}

// await calls granted, under the lock, once want has been taken.
func (l *Ledger) await(ctx context.Context, want Amount, manner Manner, granted func()) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if manner == Spare && l.asking > 0 {
		return ErrYielded
	}
	if manner != Spare {
		l.asking++
		defer func() { l.asking-- }()
	}
	if manner == Patient && l.shortage(Amount{}, want) == nil {
		if err := l.joinQueue(ctx); err != nil {
			return errors.Join(err, l.shortage(l.taken, want))
		}
		defer func() { <-l.queue }()
	} else if manner == Patient {
		manner = Now // no wait would help
	}
	for manner != Forced {
		refusal := l.refusal(want)
		if refusal == nil {
			break
		}
		if manner == Spare || !l.makeRoom(want) && manner == Now {
			return refusal
		}
		again, cancel := context.WithTimeout(ctx, recheck)
		_ = l.changed.Wait(again, &l.mu) // either way it is time to look
		if cancel(); ctx.Err() != nil {
			return errors.Join(ctx.Err(), refusal)
		}
	}
	l.taken = l.taken.plus(1, want)
	granted()
	return nil
}

// refusal lets go of the lock for the check, which may be slow.
func (l *Ledger) refusal(want Amount) error {
	if err := l.shortage(l.taken, want); err != nil || want[Memory] == 0 {
		return err
	}
	starting := l.starting
	l.mu.Unlock()
	err := l.check(starting)
	l.mu.Lock()
	return cmp.Or(l.shortage(l.taken, want), err)
}

func (l *Ledger) joinQueue(ctx context.Context) error {
	l.mu.Unlock()
	defer l.mu.Lock()
	select {
	case l.queue <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (l *Ledger) shortage(taken, want Amount) error {
	for r, total := range l.capacity {
		if total > 0 && want[r] > 0 && want[r] > total-taken[r] {
			return &Shortage{Resource(r), want[r], max(0, total-taken[r]), total}
		}
	}
	return nil
}

// makeRoom reports whether spare shares are on their way back that may be enough.
func (l *Ledger) makeRoom(want Amount) bool {
	firm := l.taken
	for _, s := range l.spare {
		firm = firm.plus(-1, s.amount)
	}
	return l.shortage(firm, want) == nil && l.recall()
}

// Recall asks for the oldest spare share back, if there is one.
func (l *Ledger) Recall() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.recall()
}

func (l *Ledger) recall() bool {
	if len(l.spare) == 0 {
		return false
	}
	if oldest := l.spare[0]; !oldest.isRecalled {
		oldest.isRecalled = true
		oldest.giveWay()
	}
	return true
}

// Taken is the sum of all shares.
func (l *Ledger) Taken() Amount {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.taken
}

func (s *Share) update(change func(*Ledger)) {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	change(s.ledger)
	s.ledger.changed.Broadcast()
}

// Settled says that what the share stands for has started, or never will.
func (s *Share) Settled() {
	s.update(func(l *Ledger) {
		if !s.isSettled {
			s.isSettled, l.starting = true, l.starting-1
		}
	})
}

// IsSpare is false once the share has been kept.
func (s *Share) IsSpare() bool {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	return slices.Contains(s.ledger.spare, s)
}

// Keep makes a spare share a firm one, unless it has been recalled.
func (s *Share) Keep() (kept bool) {
	s.update(func(l *Ledger) {
		if kept = !s.isRecalled; kept {
			l.spare = slices.DeleteFunc(l.spare, func(other *Share) bool { return other == s })
		}
	})
	return kept
}

// Grow raises the share to at least want, in the manner of [Now].
func (s *Share) Grow(ctx context.Context, want Amount) error {
	var more Amount
	s.update(func(*Ledger) {
		for r := range more {
			more[r] = max(0, want[r]-s.amount[r])
		}
	})
	if more == (Amount{}) {
		return nil
	}
	return s.ledger.await(ctx, more, Now, func() { s.amount = s.amount.plus(1, more) })
}

// Shrink lowers the share to an amount that it covers.
func (s *Share) Shrink(to Amount) {
	s.update(func(l *Ledger) { l.taken, s.amount = l.taken.plus(-1, s.amount).plus(1, to), to })
}

// Release gives all of it back.
func (s *Share) Release() {
	s.Settled()
	s.update(func(l *Ledger) {
		l.taken, s.amount = l.taken.plus(-1, s.amount), Amount{}
		l.spare = slices.DeleteFunc(l.spare, func(other *Share) bool { return other == s })
	})
}
