package sandbox

import (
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
