package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"sync"
)

var errMemberLeft = errors.New("another member of the group has ended")

// A Cohort is several sandboxes that are saved as of one moment. Each saves only once all stand still, and goes on only
// once all have saved, so that none records what another has done after its own save.
type Cohort struct {
	size int
	// left is closed by leave, once a member will come to no more meetings.
	left  chan struct{}
	leave func()

	mu sync.Mutex // guards the rest
	// arrived counts the members at the present meeting, and met is closed when that is over.
	arrived int
	met     chan struct{}
	// err is why the first member to give up a meeting did so.
	err error
}

// NewCohort returns a cohort of so many sandboxes.
func NewCohort(size int) *Cohort {
	c := &Cohort{size: size, left: make(chan struct{}), met: make(chan struct{})}
	c.leave = sync.OnceFunc(func() { close(c.left) })
	return c
}

type cohortKey struct{}

// Join returns the context for one member's save. It must end if any other member's save fails.
func (c *Cohort) Join(ctx context.Context) context.Context {
	return context.WithValue(ctx, cohortKey{}, c)
}

// Leave is called for each member whose save has returned no error. One that has ended meanwhile may have missed a
// meeting, and the others must not wait for it.
func (c *Cohort) Leave() { c.leave() }

// Err returns nil unless a member has given up a meeting. The saves are then not of one moment, even if each succeeded.
func (c *Cohort) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// AwaitCohort returns once every member of the context's cohort has called it as often. A meeting succeeds for all the
// members or for none. Without a cohort it does nothing.
func AwaitCohort(ctx context.Context) error {
	c, ok := ctx.Value(cohortKey{}).(*Cohort)
	if !ok {
		return nil
	}
	met := c.arrive()
	select {
	case <-met:
		return nil
	case <-c.left:
		return c.giveUp(met, errMemberLeft)
	case <-ctx.Done():
		return c.giveUp(met, context.Cause(ctx))
	}
}

// arrive returns the channel of the present meeting.
func (c *Cohort) arrive() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	met := c.met
	c.arrived++
	if c.arrived == c.size && c.err == nil {
		close(met)
		c.arrived, c.met = 0, make(chan struct{})
	}
	return met
}

// giveUp keeps a meeting from ever taking place, and returns cause. It returns nil if the meeting is over already.
func (c *Cohort) giveUp(met <-chan struct{}, cause error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if met != c.met {
		return nil
	}
	c.err = cmp.Or(c.err, cause)
	return cause
}
