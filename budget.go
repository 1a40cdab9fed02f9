package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/sandbox/sandbox/internal/hostmem"
	"github.com/sandbox/sandbox/internal/ledger"
)

// A Budget bounds all of one manager's sandboxes together. Each counts with its
// limits, or with the default ones where it has none. A pool's idle members count
// too, and give way to any other sandbox. One that runs on another machine counts
// only towards Sandboxes.
type Budget struct {
	// Sandboxes is how many may exist at once. The default is no bound.
	Sandboxes int
	// Memory is the bytes that they may really use. The default is three quarters of
	// what the host or its container has; [Unlimited] is no bound.
	Memory int64
	// CPUs is the processors that they share. The default is no bound.
	CPUs float64
	// Overcommit is how many times Memory and CPUs their limits may add up to. The
	// default is 4. If they then use more than Memory, the one that uses most is
	// ended, with [ErrOutOfMemory]. At 1 that cannot happen.
	Overcommit float64
	// Wait makes Create, Resume and Claim wait for room, in order, until their
	// context ends. Otherwise they fail at once with a [*BudgetError].
	Wait bool

	_ [0]func() // so that it can gain fields of any type
}

// A BudgetError says what there is too little of. It matches [ErrOverBudget].
type BudgetError struct {
	// Resource is "sandboxes", "memory" or "CPUs", which go by limits and the
	// overcommit, or else "memory in use".
	Resource string
	// These are counts, or bytes.
	Asked, Free, Total float64
}

const memoryInUse = "memory in use"

func (e *BudgetError) Error() string {
	format, remedy := formatCount, "close a sandbox, ask for less, or raise Config.Budget"
	if e.Resource == "memory" || e.Resource == memoryInUse {
		format = func(bytes float64) string { return fmt.Sprintf("%.0f MiB", bytes/(1<<20)) }
	}
	return fmt.Sprintf("%v: %s: %s is needed, and %s of %s is free; %s", ErrOverBudget, e.Resource, format(e.Asked), format(e.Free), format(e.Total), remedy)
}

func (*BudgetError) Unwrap() error { return ErrOverBudget }

func (b Budget) withDefaults() (Budget, error) {
	switch {
	case b.Sandboxes < 0, b.Memory < Unlimited, !(b.CPUs >= 0):
		return b, errors.New("the budget is negative")
	case b.Overcommit != 0 && !(b.Overcommit >= 1):
		return b, fmt.Errorf("an overcommit of %v is less than 1", b.Overcommit)
	}
	total, _ := hostmem.Read()
	b.Memory, b.Overcommit = max(0, cmp.Or(b.Memory, total/4*3)), cmp.Or(b.Overcommit, 4)
	return b, nil
}

func (b Budget) capacity() ledger.Amount {
	over := func(amount float64) int64 { return int64(math.Ceil(min(amount*b.Overcommit, 1<<62))) }
	return ledger.Amount{ledger.Sandboxes: int64(b.Sandboxes), ledger.Memory: over(float64(b.Memory)), ledger.MilliCPUs: over(b.CPUs * 1000)}
}

func amountOf(enforced Limits, caps Capabilities) ledger.Amount {
	if caps.Remote {
		return ledger.Amount{ledger.Sandboxes: 1}
	}
	standard := DefaultLimits()
	return ledger.Amount{
		ledger.Sandboxes: 1, ledger.Memory: cmp.Or(enforced.Memory, standard.Memory), ledger.MilliCPUs: int64(cmp.Or(enforced.CPUs, standard.CPUs) * 1000),
	}
}

// patience is the manner of a creation that a caller has asked for.
func (s *shared) patience() ledger.Manner {
	if s.cfg.Budget.Wait {
		return ledger.Patient
	}
	return ledger.Now
}

// overBudget gives a refusal its public form, beside the end of ctx if that is what ended a wait.
func overBudget(ctx context.Context, err error) error {
	refusal, isOver := errors.AsType[*BudgetError](err)
	if short, ok := errors.AsType[*ledger.Shortage](err); ok {
		unit := [...]float64{ledger.Sandboxes: 1, ledger.Memory: 1, ledger.MilliCPUs: 1000}[short.Resource]
		name := [...]string{ledger.Sandboxes: "sandboxes", ledger.Memory: "memory", ledger.MilliCPUs: "CPUs"}[short.Resource]
		refusal, isOver = &BudgetError{name, float64(short.Asked) / unit, float64(short.Free) / unit, float64(short.Total) / unit}, true
	}
	switch {
	case isOver && ctx.Err() != nil:
		return fmt.Errorf("%w: %w", context.Cause(ctx), refusal)
	case isOver:
		return refusal
	}
	return cmp.Or(context.Cause(ctx), err)
}
