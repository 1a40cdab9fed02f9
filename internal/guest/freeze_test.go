//go:build linux

package guest

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/sys/procstat"
)

func TestParentsStopFirstAndContinueLast(t *testing.T) {
	const shell, job, worker, suspended, latecomer = 2, 3, 4, 5, 6
	living := []livingProcess{
		{shell, procstat.Stat{Parent: 1}},
		{job, procstat.Stat{Parent: shell}},
		{worker, procstat.Stat{Parent: job}},
		{suspended, procstat.Stat{Parent: shell, IsStopped: true}},
	}
	f := newFreezeState()
	for i, want := range []int{shell, job, worker} {
		pids, allAreStopped := f.nextToStop(living)
		require.Equal(t, []int{want}, pids)
		require.False(t, allAreStopped)

		pids, allAreStopped = f.nextToStop(living)
		require.Empty(t, pids, "a child waits until its parent has obeyed the signal")
		require.False(t, allAreStopped)
		living[i].IsStopped = true
	}
	_, allAreStopped := f.nextToStop(living)
	assert.True(t, allAreStopped)

	living = append(living, livingProcess{latecomer, procstat.Stat{Parent: worker, IsStopped: true}})
	assert.Equal(t, []int{latecomer, worker, job, shell}, f.thawOrder(living), "the suspended job stays suspended")
}

func TestAFreezeWaitsForChangesAndHoldsBackLaterOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var barrier freezeBarrier
		events := make(chan string, 3)
		finish := make(chan struct{})
		change := func(name string) {
			assert.NoError(t, barrier.run(t.Context(), func() error {
				<-finish
				events <- name
				return nil
			}))
		}
		go change("earlier")
		synctest.Wait()
		go func() {
			assert.NoError(t, barrier.close(t.Context()))
			events <- "closed"
		}()
		synctest.Wait()
		go change("later")
		synctest.Wait()
		require.Empty(t, events)

		close(finish)
		synctest.Wait()
		require.Len(t, events, 2)
		barrier.open()
		assert.Equal(t, []string{"earlier", "closed", "later"}, []string{<-events, <-events, <-events})
	})
}

func TestACancelledChangeDoesNotHappenAfterTheThaw(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var barrier freezeBarrier
		require.NoError(t, barrier.close(t.Context()))
		ctx, cancel := context.WithCancel(t.Context())
		result := make(chan error)
		go func() { result <- barrier.run(ctx, func() error { return errors.New("the change happened") }) }()
		synctest.Wait()
		barrier.update(func() { // the thaw wakes the change before the change sees its context end
			barrier.isClosed = false
			barrier.changed.Broadcast()
			cancel()
		})
		assert.ErrorIs(t, <-result, context.Canceled)
	})
}
