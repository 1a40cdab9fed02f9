// Package memwatch has processes killed when a workload uses too much memory. It is for sandboxes in which no kernel
// does that, or in which a kernel could only kill the whole sandbox. A [Watch] samples the workload's memory, so the
// workload can pass its threshold for a moment.
package memwatch

import (
	"sync/atomic"
	"time"
)

const (
	// fastestGrowth, in bytes a second, decides how soon the next sample is taken.
	fastestGrowth = 4 << 30
	// minPause and maxPause bound the time between two samples.
	minPause = 4 * time.Millisecond
	maxPause = 500 * time.Millisecond

	// releaseWait is how long the memory of a killed process may take to begin to come back.
	releaseWait = time.Second
	// maxStall is how long a workload may stay above its threshold while it gives nothing back.
	maxStall = 10 * time.Second
	// significant is the least change, in bytes, that counts as growth or as giving back.
	minChange = 8 << 20
)

// A Watch holds a workload's memory to a threshold.
type Watch struct {
	// GiveUp, if set, must end the sandbox. Run calls it, and returns, when kills bring no memory back.
	GiveUp func()

	threshold  atomic.Int64
	kills      atomic.Int64
	cannotFree atomic.Bool
	// moved wakes Run when the threshold has changed.
	moved chan struct{}
}

// New returns a Watch for a threshold in bytes. The Watch does nothing until [Watch.Run] is called.
func New(threshold int64) *Watch {
	w := &Watch{moved: make(chan struct{}, 1)}
	w.threshold.Store(threshold)
	return w
}

// SetThreshold changes the threshold, and has Run take a sample at once.
func (w *Watch) SetThreshold(threshold int64) {
	w.threshold.Store(threshold)
	select {
	case w.moved <- struct{}{}:
	default:
	}
}

// SetCannotFree says whether the workload is unable to give memory back, as it is during a checkpoint. Run does not
// call GiveUp meanwhile.
func (w *Watch) SetCannotFree(cannotFree bool) { w.cannotFree.Store(cannotFree) }

// Kills returns how often Run has called kill. A call is counted before the exit of its victim can be seen.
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
		// isKilling is read before the sample, so that no kill rests on a sample from before the last kill ended.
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
			if over.isStuck(bytes, pause, w.cannotFree.Load()) && w.GiveUp != nil {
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

// pauseAfter returns the time to wait after a sample: as long as a workload needs to fill room bytes. A sample whose
// cost was high is not repeated at once.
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

// isStuck takes a sample, and reports whether the workload has given nothing back for maxStall.
func (o *overrun) isStuck(bytes int64, pause time.Duration, cannotFree bool) bool {
	if cannotFree {
		o.sinceStart = trend{}
	}
	o.sinceStart.add(bytes, pause)
	return o.sinceStart.stalled > maxStall
}

// needsKill takes a sample, and reports whether to kill a process. After the first kill it waits while memory is
// coming back, so that one large process does not get the others killed too.
func (o *overrun) needsKill(bytes int64, pause time.Duration) bool {
	o.sinceKill.add(bytes, pause)
	isGrowing := bytes > o.sinceKill.lowest+minChange
	if o.hasKilled && !isGrowing && o.sinceKill.stalled <= releaseWait {
		return false
	}
	o.hasKilled = true
	o.sinceKill = trend{}
	return true
}

// A trend tracks whether the use of memory is falling.
type trend struct {
	// lowest is zero before the first sample.
	lowest int64
	// stalled is the time since lowest last fell.
	stalled time.Duration
}

// add takes a sample, after which the watch waits for pause.
func (t *trend) add(bytes int64, pause time.Duration) {
	if t.lowest == 0 || bytes <= t.lowest-minChange {
		*t = trend{lowest: bytes}
		return
	}
	t.stalled += pause
}
