package memwatch_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox/internal/sys/memwatch"
)

const mebibyte = 1 << 20

// A workload is watched under a threshold of 100 MiB, on synctest's clock.
type workload struct {
	*memwatch.Watch
	mebibytes  atomic.Int64
	hasGivenUp atomic.Bool
}

func watch(t *testing.T, mebibytes int64, kill func()) *workload {
	w := &workload{Watch: memwatch.New(100 * mebibyte)}
	w.mebibytes.Store(mebibytes)
	w.GiveUp = func() { w.hasGivenUp.Store(true) }
	go w.Run(t.Context().Done(), func() int64 { return w.mebibytes.Load() * mebibyte }, kill)
	return w
}

func (w *workload) change(step int64, times int, interval time.Duration) {
	for range times {
		time.Sleep(interval)
		w.mebibytes.Add(step)
	}
}

func TestMemoryThatComesBackSlowlyCostsOneProcess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t, 400, func() {})
		w.change(-10, 35, 500*time.Millisecond)
		time.Sleep(time.Minute)
		assert.Equal(t, 1, w.Kills())
		assert.False(t, w.hasGivenUp.Load())
	})
}

func TestGrowthAfterAKillIsMetAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t, 110, func() {})
		w.change(10, 3, 50*time.Millisecond)
		time.Sleep(50 * time.Millisecond)
		assert.Equal(t, 4, w.Kills())
	})
}

func TestAWorkloadThatGivesNothingBackEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ignored := watch(t, 110, func() {})
		unanswered := watch(t, 110, func() { <-t.Context().Done() })
		time.Sleep(9 * time.Second)
		assert.False(t, ignored.hasGivenUp.Load())
		time.Sleep(2 * time.Second)
		assert.True(t, ignored.hasGivenUp.Load())
		assert.True(t, unanswered.hasGivenUp.Load())
		assert.Equal(t, 1, unanswered.Kills())
	})
}

func TestAWorkloadThatCannotFreeMemoryDoesNotEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t, 110, func() {})
		w.SetCannotFree(true)
		time.Sleep(time.Minute)
		assert.False(t, w.hasGivenUp.Load())
		w.SetCannotFree(false)
		time.Sleep(11 * time.Second)
		assert.True(t, w.hasGivenUp.Load())
	})
}
