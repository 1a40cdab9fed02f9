package stall

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// A slowWriter takes a fixed time for each write.
type slowWriter struct {
	each time.Duration
	err  error
}

func (w slowWriter) Write(data []byte) (int, error) {
	time.Sleep(w.each)
	return len(data), w.err
}

func TestLimits(t *testing.T) {
	for name, c := range map[string]struct {
		limit     func(*Guard)
		each      time.Duration
		wantWhole int
		wantTime  time.Duration
	}{
		"none":          {func(*Guard) {}, time.Hour, 5, 5 * time.Hour},
		"each, slow":    {(*Guard).LimitEach, time.Second, 5, 5 * time.Second},
		"each, stalled": {(*Guard).LimitEach, time.Hour, 0, MaxWrite},
		"all, quick":    {(*Guard).LimitAll, time.Millisecond, 5, 5 * time.Millisecond},
		"all, slow":     {(*Guard).LimitAll, 400 * time.Millisecond, 2, time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g, began, whole := NewGuard(time.Second), time.Now(), 0
				c.limit(g)
				for range 5 {
					if g.Write(slowWriter{each: c.each}, []byte("x")) == nil {
						whole++
					}
				}
				assert.Equal(t, c.wantWhole, whole)
				assert.Equal(t, c.wantTime, time.Since(began))
				assert.Equal(t, whole < 5, g.HasStalled())
				time.Sleep(c.each) // for the stalled write to end
			})
		})
	}
}

func TestAWritersErrorIsReturned(t *testing.T) {
	broken := errors.New("broken")
	assert.ErrorIs(t, NewGuard(0).Write(slowWriter{err: broken}, []byte("x")), broken)
}
