package lifecycle

import (
	"context"
	"maps"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// KillAfter calls kill once a command's timeout has passed, unless stop is called or the sandbox ends first.
func (m *Machine) KillAfter(id provider.ProcessID, timeout time.Duration, kill func()) (stop func()) {
	m.mu.Lock()
	if m.commands == nil {
		m.commands = map[provider.ProcessID]time.Time{}
	}
	m.commands[id] = time.Now().Add(timeout)
	m.mu.Unlock()

	waiting, stop := context.WithCancel(m.alive)
	timer := time.AfterFunc(timeout, func() {
		kill()
		stop()
	})
	context.AfterFunc(waiting, func() {
		timer.Stop()
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.commands, id)
	})
	return stop
}

// CommandTimeouts returns what remains of each timeout from KillAfter, for a memory snapshot to hold.
func (m *Machine) CommandTimeouts() map[provider.ProcessID]time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	left := map[provider.ProcessID]time.Duration{}
	for id, deadline := range m.commands {
		left[id] = max(time.Until(deadline), 0)
	}
	return left
}

// CommandDeadlines returns when each timeout from KillAfter passes, for another owner to go on with.
func (m *Machine) CommandDeadlines() map[provider.ProcessID]time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.commands)
}

// KillGrace returns [Options.KillGrace].
func (m *Machine) KillGrace() time.Duration { return m.opts.KillGrace }

// graceSteps is how finely WaitKillGrace counts the time.
const graceSteps = 100

// WaitKillGrace waits until done is closed, and reports true if [Options.KillGrace] passes first.
// Time does not count while the guest is frozen, or while isClockPaused, which may be nil, returns true.
func (m *Machine) WaitKillGrace(done <-chan struct{}, isClockPaused func() bool) bool {
	ticker := time.NewTicker(max(m.opts.KillGrace/graceSteps, time.Millisecond))
	defer ticker.Stop()
	for steps := 0; steps < graceSteps; {
		select {
		case <-done:
			return false
		case <-ticker.C:
		}
		if !m.IsFrozen() && (isClockPaused == nil || !isClockPaused()) {
			steps++
		}
	}
	return true
}
