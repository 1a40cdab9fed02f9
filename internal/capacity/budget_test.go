package capacity

import (
	"cmp"
	"errors"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/provider"
)

const gib = 1 << 30

// A shortage names the resource that a test's budget was short of.
type shortage string

func (s shortage) Error() string { return string(s) }

func newBudget(opts Options) *Budget {
	opts.Overcommit = cmp.Or(opts.Overcommit, 1)
	opts.Refusal = func(resource string, _, _, _ float64) error { return shortage(resource) }
	opts.OnShortage = func() {}
	return New(opts)
}

func take(t *testing.T, b *Budget, req Request) *Share {
	t.Helper()
	share, err := b.Take(t.Context(), req)
	require.NoError(t, err)
	share.MarkStarted()
	return share
}

func TestEachResourceIsBounded(t *testing.T) {
	req := Request{Limits: provider.Limits{Memory: gib, CPUs: 1}}
	for want, opts := range map[string]Options{
		Sandboxes: {Sandboxes: 2},
		Memory:    {Memory: gib, Overcommit: 2},
		CPUs:      {CPUs: 2.5},
	} {
		b := newBudget(opts)
		first := take(t, b, req)
		take(t, b, req)
		_, err := b.Take(t.Context(), req)
		assert.Equal(t, shortage(want), err)
		first.Release()
		take(t, b, req)
	}
}

func TestALimitThatIsNotEnforcedCountsAsTheDefault(t *testing.T) {
	b := newBudget(Options{})
	take(t, b, Request{})
	take(t, b, Request{IsRemote: true})
	assert.Equal(t, description.DefaultLimits().Memory, b.PromisedMemory())
}

func TestAForcedRequestGoesOverTheBudget(t *testing.T) {
	b := newBudget(Options{Sandboxes: 1})
	take(t, b, Request{})
	take(t, b, Request{Priority: Forced})
	assert.Equal(t, 2*description.DefaultLimits().Memory, b.PromisedMemory())
}

func TestQueuedRequestsAreServedInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, served := newBudget(Options{Sandboxes: 1}), make(chan int)
		first := take(t, b, Request{})
		for i := range 3 {
			go func() {
				defer take(t, b, Request{Priority: Queued}).Release()
				served <- i
			}()
			synctest.Wait()
		}
		_, err := b.Take(t.Context(), Request{Priority: Evictable})
		assert.ErrorIs(t, err, ErrYielded)
		first.Release()
		assert.Equal(t, []int{0, 1, 2}, []int{<-served, <-served, <-served})
	})
}

func TestARequestThatCanNeverFitDoesNotWait(t *testing.T) {
	b := newBudget(Options{Memory: gib})
	_, err := b.Take(t.Context(), Request{Limits: provider.Limits{Memory: 2 * gib}, Priority: Queued})
	assert.Equal(t, shortage(Memory), err)
}

func TestTheOldestEvictableShareGivesWay(t *testing.T) {
	b := newBudget(Options{Sandboxes: 2})
	var older *Share
	older = take(t, b, Request{Priority: Evictable, Evict: func() { go older.Release() }})
	newer := take(t, b, Request{Priority: Evictable, Evict: func() { t.Error("one was enough") }})
	take(t, b, Request{})
	assert.False(t, older.MakeFirm())
	assert.True(t, newer.MakeFirm())
	_, err := b.Take(t.Context(), Request{})
	assert.Equal(t, shortage(Sandboxes), err)
}

func TestAResizeHoldsBothSizesUntilItsOutcomeIsKnown(t *testing.T) {
	b := newBudget(Options{Memory: 3 * gib})
	share := take(t, b, Request{Limits: provider.Limits{Memory: 2 * gib}})
	var during int64
	resize := func(memory int64, outcome error) error {
		return share.Resize(t.Context(), provider.Limits{Memory: memory}, func() error {
			during = b.PromisedMemory()
			return outcome
		})
	}
	assert.Equal(t, shortage(Memory), resize(4*gib, nil))
	assert.Equal(t, os.ErrInvalid, resize(3*gib, os.ErrInvalid))
	assert.Equal(t, []int64{3 * gib, 2 * gib}, []int64{during, b.PromisedMemory()})
	assert.NoError(t, resize(gib, nil))
	assert.Equal(t, []int64{2 * gib, gib}, []int64{during, b.PromisedMemory()})
}

type fakeWorkload struct {
	memory    int64
	isLeaving bool
	failure   error
}

func (w *fakeWorkload) Memory() int64    { return w.memory }
func (*fakeWorkload) MemoryLimit() int64 { return gib }
func (w *fakeWorkload) IsLeaving() bool  { return w.isLeaving }
func (w *fakeWorkload) Fail(cause error) { w.failure = cause }

func TestWhoGivesWayWhenMemoryRunsShort(t *testing.T) {
	for name, c := range map[string]struct {
		isEvictable, isLeaving bool
		want                   []bool // the largest fails, and is evicted
	}{
		"the largest sandbox": {want: []bool{true, false}},
		"a pool's member":     {isEvictable: true, want: []bool{false, true}},
		"nobody":              {isLeaving: true, want: []bool{false, false}},
	} {
		synctest.Test(t, func(t *testing.T) {
			b, isEvicted := newBudget(Options{Memory: gib, Overcommit: 4}), false
			small, large := &fakeWorkload{memory: gib / 2}, &fakeWorkload{memory: gib * 3 / 4, isLeaving: c.isLeaving}
			req := Request{Limits: provider.Limits{Memory: gib}}
			first := take(t, b, req)
			if c.isEvictable {
				req.Priority, req.Evict = Evictable, func() { isEvicted = true }
			}
			take(t, b, req).Track(large)
			first.Track(small)
			time.Sleep(longestInterval)
			b.relievePressure()
			assert.Equal(t, c.want, []bool{errors.Is(large.failure, provider.ErrOutOfMemory), isEvicted}, name)
			assert.NoError(t, small.failure, name)
		})
	}
}
