package lifecycle

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestACohortDoesNotMeetOnceAMemberHasGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := NewCohort(2)
		for range 2 {
			ctx, cancel := context.WithTimeout(c.Join(t.Context()), time.Second)
			assert.ErrorIs(t, AwaitCohort(ctx), context.DeadlineExceeded)
			cancel()
		}
		assert.ErrorIs(t, c.Err(), context.DeadlineExceeded)
	})
}

func TestACohortDoesNotWaitForAMemberThatHasLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := NewCohort(2)
		ctx := c.Join(t.Context())
		go func() {
			assert.NoError(t, AwaitCohort(ctx))
			c.Leave()
		}()
		assert.NoError(t, AwaitCohort(ctx))
		assert.ErrorIs(t, AwaitCohort(ctx), errMemberLeft)
	})
}
