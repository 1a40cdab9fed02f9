//go:build linux

package container

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/cgroup"
)

const (
	// fastestGrowth, in bytes a second, decides how soon to look again.
	fastestGrowth     = 4 << 30
	minPause          = 4 * time.Millisecond
	maxPause          = 500 * time.Millisecond
	timeToGiveBack    = time.Second
	timeToObeyRequest = 5 * time.Second
)

// A memoryWatch counts the processes that were killed for lack of memory, and
// has them killed where the kernel could only kill the whole sandbox. The
// cgroup's limit stands behind it.
type memoryWatch struct {
	group     *cgroup.Group
	threshold atomic.Int64
	moved     chan struct{}
	shed      atomic.Int64
	// seen is the kernel's count when a command last began or was killed.
	seen atomic.Int64
}

func (w *memoryWatch) move(threshold int64) {
	w.threshold.Store(threshold)
	select {
	case w.moved <- struct{}{}:
	default:
	}
}

func (w *memoryWatch) kills() int {
	byKernel := w.group.OOMKills()
	w.seen.Store(int64(byKernel))
	return byKernel + int(w.shed.Load())
}

// killedSandbox reports whether there was a kill that no command accounts for.
func (w *memoryWatch) killedSandbox() bool { return int64(w.group.OOMKills()) > w.seen.Load() }

func (w *memoryWatch) run(instance *Guest) {
	var lastShed time.Time
	for {
		room := w.threshold.Load() - instance.workloadMemory()
		if room >= 0 {
			lastShed = time.Time{}
		} else if time.Since(lastShed) > timeToGiveBack {
			w.shed.Add(1) // before the exit can be seen
			ctx, cancel := context.WithTimeout(context.Background(), timeToObeyRequest)
			_ = instance.Shed(ctx) // if it does not help, the kernel will
			cancel()
			lastShed = time.Now()
		}
		pause := time.Duration(float64(room) / fastestGrowth * float64(time.Second))
		select {
		case <-instance.Done():
			return
		case <-w.moved:
		case <-time.After(min(max(pause, minPause), maxPause)):
		}
	}
}
