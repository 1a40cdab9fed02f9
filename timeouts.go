package sandbox

import (
	"context"
	"sync"
	"time"
)

// commandDeadlines holds the time at which each running command that has a [Cmd.Timeout] is killed.
type commandDeadlines struct {
	mu        sync.Mutex
	byProcess map[ProcessID]time.Time
}

func (d *commandDeadlines) set(id ProcessID, deadline time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byProcess == nil {
		d.byProcess = map[ProcessID]time.Time{}
	}
	d.byProcess[id] = deadline
}

func (d *commandDeadlines) remove(id ProcessID) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.byProcess, id)
}

// timeLeft returns what remains of each command's timeout, for a memory snapshot to hold.
func (d *commandDeadlines) timeLeft() map[ProcessID]time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	left := map[ProcessID]time.Duration{}
	for id, deadline := range d.byProcess {
		left[id] = max(time.Until(deadline), 0)
	}
	return left
}

// resumeTimeouts gives the commands of a memory snapshot the time that they had left when it was taken.
func (b *box) resumeTimeouts(left map[ProcessID]time.Duration) {
	for id, timeout := range left {
		b.killAfter(id, timeout, func() { _ = b.killProcess(id, true) }) // a kill that fails ends the sandbox
	}
}

// killAfter calls kill once the timeout has passed, unless stop is called or the sandbox ends first.
func (b *box) killAfter(id ProcessID, timeout time.Duration, kill func()) (stop func()) {
	b.deadlines.set(id, time.Now().Add(timeout))
	waiting, stop := context.WithCancel(b.lifetime)
	timer := time.AfterFunc(timeout, func() {
		kill()
		stop()
	})
	context.AfterFunc(waiting, func() {
		timer.Stop()
		b.deadlines.remove(id)
	})
	return stop
}
