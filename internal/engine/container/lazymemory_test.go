//go:build linux

package container

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

type watchedCloser struct{ isClosed atomic.Bool }

func (c *watchedCloser) Close() error {
	c.isClosed.Store(true)
	return nil
}

func TestOnlyAGuestThatStallsAnAbandonedCheckpointIsEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		var stalled, slow watchedCloser
		defer closeIfOverdue(ctx, &stalled)()
		stopSlow := closeIfOverdue(ctx, &slow)
		time.Sleep(2 * checkpointGrace)
		assert.False(t, stalled.isClosed.Load())

		cancel()
		time.Sleep(checkpointGrace / 2)
		stopSlow()
		time.Sleep(checkpointGrace)
		assert.True(t, stalled.isClosed.Load())
		assert.False(t, slow.isClosed.Load())
	})
}
