// Package shed has the largest process killed where a kernel could only kill the
// whole sandbox. It samples, so a limit of that kernel's must stand behind it.
package shed

import (
	"sync/atomic"
	"time"
)

const (
	// fastestGrowth, in bytes a second, decides how soon to look again.
	fastestGrowth  = 4 << 30
	minPause       = 4 * time.Millisecond
	maxPause       = 500 * time.Millisecond
	timeToGiveBack = time.Second
)

// A Watch holds a workload to a threshold.
type Watch struct {
	threshold, kills atomic.Int64
	moved            chan struct{}
}

// Above returns a watch that is not yet running.
func Above(threshold int64) *Watch {
	w := &Watch{moved: make(chan struct{}, 1)}
	w.threshold.Store(threshold)
	return w
}

// Move changes the threshold.
func (w *Watch) Move(threshold int64) {
	w.threshold.Store(threshold)
	select {
	case w.moved <- struct{}{}:
	default:
	}
}

// Kills counts each before its exit can be seen.
func (w *Watch) Kills() int { return int(w.kills.Load()) }

// Run calls kill whenever used is past the threshold, until done is closed.
func (w *Watch) Run(done <-chan struct{}, used func() int64, kill func()) {
	var lastKill time.Time
	for {
		room := w.threshold.Load() - used()
		if room >= 0 {
			lastKill = time.Time{}
		} else if time.Since(lastKill) > timeToGiveBack {
			w.kills.Add(1)
			kill()
			lastKill = time.Now()
		}
		pause := time.Duration(float64(room) / fastestGrowth * float64(time.Second))
		select {
		case <-done:
			return
		case <-w.moved:
		case <-time.After(min(max(pause, minPause), maxPause)):
		}
	}
}
