package lifecycle

import (
	"errors"
	"fmt"
	"time"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/provider"
)

var (
	errLifetime = errs.Wrap(provider.ErrDead, fmt.Errorf("%w: the lifetime ended", errs.ErrExpired))
	errIdle     = errs.Wrap(provider.ErrDead, fmt.Errorf("%w: the sandbox was idle", errs.ErrExpired))
)

// clocks are the times that a Machine keeps. Machine.mu guards them.
type clocks struct {
	// deadline is when the lifetime ends, or when a Stopping or Held sandbox is overdue. Zero is never.
	deadline    time.Time
	idleTimeout time.Duration
	// calls counts the calls in progress, and lastUsed is when the last one ended.
	calls    int
	lastUsed time.Time
	// timer, if set, runs onTimer no later than the next timeout.
	timer *time.Timer
	// commands holds the time at which each running command that has a timeout is killed.
	commands map[provider.ProcessID]time.Time
}

// Ready moves the sandbox to [Running], until the deadline, and starts its idle time. Zero is no timeout.
func (m *Machine) Ready(deadline time.Time, idleTimeout time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fireLocked(ready)
	// Even a sandbox that has just died goes to its caller, who may read its log, or restart it with this deadline.
	m.lastLive = Running
	m.idleTimeout = idleTimeout
	m.setDeadlineLocked(deadline)
}

// DeadlineIn returns the end of a lifetime that starts now. Zero is never.
func DeadlineIn(lifetime time.Duration) time.Time {
	if lifetime == 0 {
		return time.Time{}
	}
	return time.Now().Add(lifetime)
}

// SetLifetime has the sandbox time out so long from now, or never if lifetime is zero.
func (m *Machine) SetLifetime(lifetime time.Duration) error {
	return m.setDeadline(DeadlineIn(lifetime))
}

// setDeadline checks the state under the same lock, so a deadline is either refused or seen by PassDeadlineTo.
func (m *Machine) setDeadline(deadline time.Time) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.checkLocked(Work); err != nil {
		return err
	}
	m.setDeadlineLocked(deadline)
	return nil
}

func (m *Machine) setDeadlineLocked(deadline time.Time) {
	m.deadline = deadline
	m.lastUsed = time.Now()
	m.setTimerLocked()
}

// Deadline returns when the lifetime ends or, for a sandbox that is [Held], its grace. Zero is never.
func (m *Machine) Deadline() time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.deadline
}

// PassDeadlineTo gives the deadline of a sandbox that has ended to its successor.
func (m *Machine) PassDeadlineTo(next *Machine) {
	m.mu.Lock()
	deadline := m.deadline
	if errors.Is(m.stopCause, errLifetime) { // it passed meanwhile, and m.deadline is now that of the last save
		deadline = time.Now()
	}
	m.mu.Unlock()
	_ = next.setDeadline(deadline) // it is refused only if next is ending already
}

// Use keeps the sandbox from being idle until done is called.
func (m *Machine) Use() (done func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.calls++
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.calls--
		m.lastUsed = time.Now()
	}
}

// Touch notes a use that takes no time.
func (m *Machine) Touch() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastUsed = time.Now()
}

// TimeOut treats cause as a timeout: the sandbox is saved first, and ended second.
// A sandbox that no caller has yet just ends.
func (m *Machine) TimeOut(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.state.HasCaller() {
		m.endLocked(cause)
		return
	}
	m.timeOutLocked(cause)
}

func (m *Machine) timeOutLocked(cause error) {
	if !m.fireLocked(stop) {
		return
	}
	m.stopCause = cause
	m.setDeadlineLocked(time.Now().Add(m.opts.SaveTimeout + m.opts.HoldTime)) // in case the guest stalls the save
	go m.opts.OnTimeout(cause)
}

// Hold moves a [Stopping] sandbox to [Held], for [Options.HoldTime]. It reports false if the sandbox has ended.
func (m *Machine) Hold() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.fireLocked(hold) {
		return false
	}
	m.setDeadlineLocked(time.Now().Add(m.opts.HoldTime))
	return true
}

// idleDeadlineLocked returns the earliest time at which the sandbox can have been idle for too long, or zero.
func (m *Machine) idleDeadlineLocked() time.Time {
	switch {
	case m.idleTimeout == 0 || !m.state.Allows(Work):
		return time.Time{}
	case m.calls > 0:
		return time.Now().Add(m.idleTimeout)
	}
	return m.lastUsed.Add(m.idleTimeout)
}

// setTimerLocked sets m.timer for the next timeout. A use does not reset the timer: onTimer finds it early.
func (m *Machine) setTimerLocked() {
	if m.timer != nil {
		m.timer.Stop()
	}
	if m.HasEnded() || !m.state.HasCaller() {
		return
	}
	next := m.deadline
	if idle := m.idleDeadlineLocked(); next.IsZero() || !idle.IsZero() && idle.Before(next) {
		next = idle
	}
	if !next.IsZero() {
		m.timer = time.AfterFunc(time.Until(next), m.onTimer)
	}
}

func (m *Machine) onTimer() {
	m.mu.Lock()
	defer m.mu.Unlock()
	isDue := func(at time.Time) bool { return !at.IsZero() && !time.Now().Before(at) }
	switch {
	case m.HasEnded():
	case isDue(m.deadline) && m.stopCause != nil:
		m.deadline = time.Time{}
		go m.opts.OnOverdue(m.stopCause)
	case isDue(m.deadline):
		m.timeOutLocked(errLifetime)
	case isDue(m.idleDeadlineLocked()):
		m.timeOutLocked(errIdle)
	default:
		m.setTimerLocked()
	}
}
