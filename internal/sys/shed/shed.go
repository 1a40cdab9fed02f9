// Package shed has processes killed for lack of memory where no kernel does that, or where a kernel could only
// kill the whole sandbox. It samples, so a workload can pass its threshold for a moment.
package shed

import (
	"sync/atomic"
	"time"
)

const (
	// fastestGrowth, in bytes a second, decides how soon to look again.
	fastestGrowth = 4 << 30
	minPause      = 4 * time.Millisecond
	maxPause      = 500 * time.Millisecond

	// timeToRelease is how long the memory of a killed process may take to begin to come back.
	timeToRelease = time.Second
	// timeToComply is how long a workload may stay above its threshold while it gives nothing back.
	timeToComply = 10 * time.Second
	// significant is the least change, in bytes, that counts as growth or as giving back.
	significant = 8 << 20
)

// A Watch holds a workload to a threshold.
type Watch struct {
	// GiveUp, if set, must end the sandbox. Run calls it, and returns, when kills bring no memory back.
	GiveUp func()

	threshold, kills atomic.Int64
	isExcused        atomic.Bool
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

// Excuse says whether the workload is unable to give memory back, as it is during a checkpoint.
// GiveUp is not called meanwhile.
func (w *Watch) Excuse(isExcused bool) { w.isExcused.Store(isExcused) }

// Kills counts each before its exit can be seen.
func (w *Watch) Kills() int { return int(w.kills.Load()) }

// Run calls kill whenever used is past the threshold, until done is closed. kill should return once its victims
// have ended. Run goes on calling used meanwhile, and makes one call of kill at a time.
func (w *Watch) Run(done <-chan struct{}, used func() int64, kill func()) {
	var (
		over      *overrun // nil while the workload is within its threshold
		isKilling atomic.Bool
	)
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		// This comes first, so that no kill rests on a sample from before the last one ended.
		wasKilling := isKilling.Load()
		began := time.Now()
		bytes := used()
		room := w.threshold.Load() - bytes
		pause := pauseAfter(room, time.Since(began))

		switch {
		case room >= 0:
			over = nil
		case over == nil:
			over = newOverrun(bytes)
		}
		if over != nil {
			if over.isHopeless(bytes, pause, w.isExcused.Load()) && w.GiveUp != nil {
				w.GiveUp()
				return
			}
			if !wasKilling && over.needsKill(bytes, pause) {
				w.kills.Add(1)
				isKilling.Store(true)
				go func() {
					defer isKilling.Store(false)
					kill()
				}()
			}
		}

		timer.Reset(pause)
		select {
		case <-done:
			return
		case <-w.moved:
		case <-timer.C:
		}
	}
}

// pauseAfter returns how long a workload needs to fill room. A sample that was costly is not taken again at once.
func pauseAfter(room int64, cost time.Duration) time.Duration {
	seconds := min(float64(room)/fastestGrowth, maxPause.Seconds())
	return max(time.Duration(seconds*float64(time.Second)), minPause, min(cost, maxPause/10))
}

// An overrun is one unbroken stay above the threshold. Its times are sums of the pauses between samples,
// so a watch that was itself stopped or starved does not hold that against the workload.
type overrun struct {
	// sinceStart follows the whole overrun, and sinceKill the time since the last kill ended.
	sinceStart, sinceKill trend
	hasKilled             bool
}

func newOverrun(bytes int64) *overrun { return &overrun{sinceStart: trend{lowest: bytes}} }

// isHopeless takes a sample, and reports whether the workload has given nothing back for timeToComply.
func (o *overrun) isHopeless(bytes int64, pause time.Duration, isExcused bool) bool {
	if isExcused {
		o.sinceStart = trend{}
	}
	o.sinceStart.add(bytes, pause)
	return o.sinceStart.stalled > timeToComply
}

// needsKill takes a sample. After the first kill it waits while memory is coming back, so that one large
// process does not cost the others their lives.
func (o *overrun) needsKill(bytes int64, pause time.Duration) bool {
	o.sinceKill.add(bytes, pause)
	isGrowing := bytes > o.sinceKill.lowest+significant
	if o.hasKilled && !isGrowing && o.sinceKill.stalled <= timeToRelease {
		return false
	}
	o.hasKilled, o.sinceKill = true, trend{}
	return true
}

// A trend follows whether a use of memory falls.
type trend struct {
	// lowest is zero before the first sample.
	lowest int64
	// stalled is the time since lowest last fell.
	stalled time.Duration
}

func (t *trend) add(bytes int64, pause time.Duration) {
	if t.lowest == 0 || bytes <= t.lowest-significant {
		*t = trend{lowest: bytes}
		return
	}
	t.stalled += pause
}
