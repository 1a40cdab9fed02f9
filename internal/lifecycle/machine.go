package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/provider"
)

// Options are a Machine's timeouts, and what it calls when one passes.
type Options struct {
	// SaveTimeout bounds each [Machine.Exclusive] operation.
	SaveTimeout time.Duration
	// HoldTime is how long a sandbox stays [Held].
	HoldTime time.Duration
	// KillGrace is how long a guest has to obey.
	KillGrace time.Duration

	// OnTimeout is called, in its own goroutine, when a timeout has made the sandbox [Stopping].
	// It is to save the sandbox and call End, or else call Hold.
	OnTimeout func(cause error)
	// OnOverdue is called likewise when a sandbox has been Stopping or Held for too long. It must call End.
	OnOverdue func(cause error)
}

// A Machine is one sandbox's lifecycle. It is safe for concurrent use.
type Machine struct {
	opts Options

	// alive is cancelled, under mu, on the transition to Ended. Its cause is why the sandbox ended.
	alive  context.Context
	cancel context.CancelCauseFunc
	// released is closed on the transition to Released, after releaseErr is set.
	released   chan struct{}
	releaseErr error
	// exclusive is the lock of Exclusive. It is a channel so that a context can give up on it.
	exclusive chan struct{}

	// mu guards the rest.
	mu    sync.Mutex
	state State
	// lastLive is state, or the state that the sandbox was in when it ended.
	lastLive State
	// stopCause is why the sandbox is Stopping or Held.
	stopCause error
	// engineErr, once the engine runs, returns why it has died.
	engineErr func() error
	// isFrozen is apart from state, since a save freezes the guest in any live state.
	isFrozen bool
	clocks
}

// New returns a Machine in its first state, which is [Starting] or [Pooled].
func New(first State, opts Options) *Machine {
	m := &Machine{
		opts:      opts,
		released:  make(chan struct{}),
		exclusive: make(chan struct{}, 1),
		state:     first,
		lastLive:  first,
	}
	m.alive, m.cancel = context.WithCancelCause(context.Background())
	return m
}

// fireLocked is the only code that changes m.state. It reports whether the table has the transition.
func (m *Machine) fireLocked(e event) bool {
	next, ok := m.state.after(e)
	if !ok {
		return false
	}
	m.state = next
	if next != Ended && next != Released {
		m.lastLive = next
	}
	return true
}

func (m *Machine) fire(e event) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fireLocked(e)
}

// State returns the present state.
func (m *Machine) State() State {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state
}

// LastLiveState is like State, but for a sandbox that has ended it returns the state before that.
func (m *Machine) LastLiveState() State {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.lastLive
}

// Check returns nil if the present state allows op. Otherwise it returns why the sandbox is ending or has ended.
func (m *Machine) Check(op Operation) error {
	if err := m.Err(); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.checkLocked(op)
}

func (m *Machine) checkLocked(op Operation) error {
	if m.state.Allows(op) {
		return nil
	}
	if cause := cmp.Or(context.Cause(m.alive), m.stopCause); cause != nil {
		return cause
	}
	return errs.Invalidf("operation", "cannot %s a sandbox that is %s", op, m.state)
}

// Claim moves a pool's member to [Starting].
func (m *Machine) Claim() { m.fire(claim) }

// WhileReplacing runs startSuccessor in the state [Replacing]. Unless that ends the sandbox, it then runs on.
func (m *Machine) WhileReplacing(startSuccessor func() error) error {
	m.fire(beginReplace)
	defer m.fire(cancelReplace)
	return startSuccessor()
}

// Stop moves the sandbox to [Stopping], where it refuses work with cause.
func (m *Machine) Stop(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fireLocked(stop) {
		m.stopCause = cause
	}
}

// End moves the sandbox to [Ended], from any live state. The first cause is the one that stands.
func (m *Machine) End(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.endLocked(cause)
}

func (m *Machine) endLocked(cause error) {
	if m.fireLocked(end) {
		m.cancel(cause)
		m.setTimerLocked()
	}
}

// Fail ends a sandbox that cannot go on, with an error that wraps [provider.ErrDead] and cause.
func (m *Machine) Fail(cause error) { m.End(errs.Wrap(provider.ErrDead, cause)) }

// Release moves an ended sandbox to [Released]. err is what [Machine.Wait] then returns.
func (m *Machine) Release(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fireLocked(release) {
		m.releaseErr = err
		close(m.released)
	}
}

// Context is cancelled when the sandbox ends, with the cause.
func (m *Machine) Context() context.Context { return m.alive }

// HasEnded reports whether the sandbox is [Ended] or [Released].
func (m *Machine) HasEnded() bool { return m.alive.Err() != nil }

// Released is closed in the state [Released].
func (m *Machine) Released() <-chan struct{} { return m.released }

// Wait waits for the state [Released], and returns what went wrong in the last save or the release.
func (m *Machine) Wait() error {
	<-m.released
	return m.releaseErr
}

// WatchEngine has Err consult the engine, so that a call which fails of the engine's death finds the sandbox ended.
func (m *Machine) WatchEngine(engineErr func() error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.engineErr = engineErr
}

// Err returns nil while the sandbox lives, and then why it ended. If it finds the engine dead, it ends the sandbox.
func (m *Machine) Err() error {
	m.mu.Lock()
	engineErr := m.engineErr
	m.mu.Unlock()
	if engineErr != nil {
		if err := engineErr(); err != nil {
			m.End(err)
		}
	}
	return context.Cause(m.alive)
}

// Explain replaces an engine's report that the sandbox is dead with the first cause of its end.
func (m *Machine) Explain(err error) error {
	if !errors.Is(err, provider.ErrDead) {
		return err
	}
	if cause := m.Err(); cause != nil {
		return cause
	}
	// The report of an engine on another machine can overtake that engine's Err. In a state that refuses work, err may
	// instead be that refusal, and the sandbox must live until it is saved.
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.engineErr != nil && m.state.Allows(Work) {
		m.endLocked(err)
	}
	return err
}
