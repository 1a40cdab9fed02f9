package lifecycle

import (
	"context"
	"errors"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/provider"
)

var errTest = errors.New("the test ended it")

// running returns a machine that is held when it times out, and ended when it is overdue.
func running(lifetime, idleTimeout time.Duration) *Machine {
	var m *Machine
	m = New(Starting, Options{
		SaveTimeout: time.Minute, HoldTime: time.Hour, KillGrace: 10 * time.Second,
		OnTimeout: func(error) { m.Hold() },
		OnOverdue: func(cause error) { m.End(cause) },
	})
	m.Ready(DeadlineIn(lifetime), idleTimeout)
	return m
}

func TestTheFirstCauseStands(t *testing.T) {
	m := running(0, 0)
	m.End(errTest)
	m.Fail(errors.New("later"))
	assert.Equal(t, errTest, m.Err())
	assert.Equal(t, errTest, m.Explain(provider.ErrDead))
	assert.Equal(t, errTest, m.Check(Read))
	assert.Equal(t, []State{Ended, Running}, []State{m.State(), m.LastLiveState()})
	m.Release(os.ErrPermission)
	assert.Equal(t, os.ErrPermission, m.Wait())
}

func TestAReportOfDeathEndsTheSandbox(t *testing.T) {
	stopping := running(0, 0)
	stopping.WatchEngine(func() error { return nil })
	stopping.Stop(provider.ErrDead)
	require.Error(t, stopping.Explain(stopping.Check(Work)))
	require.NoError(t, stopping.Err(), "its own refusal is no such report")

	m := running(0, 0)
	m.WatchEngine(func() error { return nil })
	assert.Equal(t, errTest, m.Explain(errTest))
	require.NoError(t, m.Err())
	assert.Equal(t, provider.ErrDead, m.Explain(provider.ErrDead))
	assert.Equal(t, provider.ErrDead, m.Err())
}

func TestATimeoutHoldsAndThenEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := running(time.Minute, 0)
		time.Sleep(time.Minute)
		synctest.Wait()
		assert.Equal(t, Held, m.State())
		assert.NoError(t, m.Check(Read))
		assert.ErrorIs(t, m.Check(Work), errs.ErrExpired)
		assert.ErrorIs(t, m.SetLifetime(time.Hour), errs.ErrExpired)

		held := time.Now()
		<-m.Context().Done()
		assert.Equal(t, time.Hour, time.Since(held))
		assert.ErrorIs(t, m.Err(), provider.ErrDead)
	})
}

func TestACallInProgressIsNotIdleTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := running(0, time.Minute)
		done := m.Use()
		time.Sleep(time.Hour + time.Second)
		done()
		time.Sleep(59 * time.Second)
		assert.Equal(t, Running, m.State())
		time.Sleep(time.Second)
		synctest.Wait()
		assert.Equal(t, Held, m.State())
		m.End(errTest)
	})
}

func TestALifetimeThatEndsDuringARollbackEndsTheSuccessor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, next := running(time.Minute, 0), running(0, 0)
		require.NoError(t, m.WhileReplacing(func() error {
			time.Sleep(2 * time.Minute)
			m.End(errTest)
			m.PassDeadlineTo(next)
			return nil
		}))
		time.Sleep(time.Nanosecond)
		synctest.Wait()
		assert.ErrorIs(t, next.Check(Work), errs.ErrExpired)
		next.End(errTest)
	})
}

func TestAnOperationThatWaitedIsCheckedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, result := running(0, 0), make(chan error)
		require.NoError(t, m.Exclusive(t.Context(), Save, func(context.Context) error {
			go func() { result <- m.Exclusive(t.Context(), Work, func(context.Context) error { return nil }) }()
			synctest.Wait()
			m.Stop(errTest)
			return nil
		}))
		assert.Equal(t, errTest, <-result)
	})
}

// A fakeFreezer lists its calls, and fails each with err.
type fakeFreezer struct {
	calls []string
	err   error
}

func (f *fakeFreezer) Freeze(context.Context) error { return f.called("freeze") }
func (f *fakeFreezer) Thaw(context.Context) error   { return f.called("thaw") }

func (f *fakeFreezer) called(name string) error {
	f.calls = append(f.calls, name)
	return f.err
}

func TestOnlyASandboxThatGoesOnIsThawed(t *testing.T) {
	m, guest := running(0, 0), new(fakeFreezer)
	assert.ErrorIs(t, m.WhileFrozen(t.Context(), guest, func() error { return os.ErrInvalid }), os.ErrInvalid)
	m.Stop(errTest)
	assert.NoError(t, m.WhileFrozen(t.Context(), guest, func() error { return nil }))
	assert.Equal(t, []string{"freeze", "thaw", "freeze"}, guest.calls)
}

func TestAGuestThatDoesNotFreezeIsEnded(t *testing.T) {
	m := running(0, 0)
	err := m.WhileFrozen(t.Context(), &fakeFreezer{err: os.ErrInvalid}, func() error { panic("not frozen") })
	assert.ErrorIs(t, err, provider.ErrDead)
	assert.True(t, m.HasEnded())
}

func TestFrozenTimeDoesNotCountAgainstAGuest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, began := running(0, 0), time.Now()
		go m.WhileFrozen(t.Context(), new(fakeFreezer), func() error { //nolint:errcheck // it cannot fail
			time.Sleep(time.Hour)
			return nil
		})
		assert.True(t, m.WaitKillGrace(nil, nil))
		assert.InDelta(t, time.Hour+10*time.Second, time.Since(began), float64(time.Second))
	})
}

func TestASandboxThatDiesAsItBecomesReadyHasItsDeadline(t *testing.T) {
	m := New(Starting, Options{})
	m.End(errTest)
	m.Ready(DeadlineIn(time.Hour), 0)
	assert.Equal(t, []State{Ended, Running}, []State{m.State(), m.LastLiveState()})
	assert.NotZero(t, m.Deadline())
}
