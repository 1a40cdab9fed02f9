package lifecycle

import (
	"context"
	"sync"
)

// A Cohort is several sandboxes that are saved as of one moment. Each saves only once all stand still, and goes on only
// once all have saved, so that none records what another has done after its own save.
type Cohort struct {
	size int

	mu sync.Mutex // guards the rest
	// arrived counts the members at the present meeting, and met is closed when that is over.
	arrived int
	met     chan struct{}
}

// NewCohort returns a cohort of so many sandboxes.
func NewCohort(size int) *Cohort { return &Cohort{size: size, met: make(chan struct{})} }

type cohortKey struct{}

// Join returns the context for one member's save. It must end if any other member's save fails.
func (c *Cohort) Join(ctx context.Context) context.Context {
	return context.WithValue(ctx, cohortKey{}, c)
}

// AwaitCohort returns once every member of the context's cohort has called it as often. Without a cohort it does nothing.
func AwaitCohort(ctx context.Context) error {
	c, ok := ctx.Value(cohortKey{}).(*Cohort)
	if !ok {
		return nil
	}
	c.mu.Lock()
	met := c.met
	c.arrived++
	if c.arrived == c.size {
		close(met)
		c.arrived, c.met = 0, make(chan struct{})
	}
	c.mu.Unlock()
	select {
	case <-met:
	case <-ctx.Done():
	}
	select {
	case <-met: // which counts even if ctx has ended since, so that all members agree
		return nil
	default:
		return context.Cause(ctx)
	}
}
