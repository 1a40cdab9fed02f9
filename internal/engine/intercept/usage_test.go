//go:build linux

package intercept

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestMeasurementsOnDemandTakeABoundedShareOfTheTime(t *testing.T) {
	const took, span = 100 * time.Millisecond, time.Hour
	var p rateLimit
	var spent time.Duration
	start := time.Unix(1e9, 0)
	for now := start; now.Before(start.Add(span)); now = now.Add(took) {
		if now.Before(p.next) {
			require.GreaterOrEqual(t, spent, burstTime, "the first ones do not wait")
			now = p.next
		}
		p.spend(now, took)
		spent += took
	}
	assert.InDelta(t, span/timeShare+burstTime, spent, float64(3*took))
}

func TestOnlyAReservationThatCouldFitIsWorthAMeasurement(t *testing.T) {
	const limit = 1 << 20
	s, err := New(t.TempDir(), Config{Limit: limit})
	require.NoError(t, err)
	defer s.changes.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	require.NoError(t, s.reserve(limit))
	require.ErrorIs(t, s.reserve(limit+1), unix.ENOSPC)
	assert.Zero(t, s.rateLimit)

	due := time.Now().Add(time.Millisecond)
	s.rateLimit.next = due
	require.NoError(t, s.reserve(limit), "the first charge was never used")
	assert.True(t, s.rateLimit.next.After(due))
}
