package core_test

import (
	"context"
	"errors"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

func limitedFake() *fakeEngine {
	return newFake(sandbox.UserKernel, provider.MemoryLimit, provider.CPULimit, provider.Resize)
}

func sized(gibibytes int64, cpus float64) sandbox.Spec {
	return sandbox.Spec{Image: "image", Limits: sandbox.Limits{Memory: gibibytes << 30, CPUs: cpus}}
}

func create(t *testing.T, m *sandbox.Manager, spec sandbox.Spec) sandbox.Sandbox {
	t.Helper()
	sb, err := m.Create(t.Context(), spec)
	require.NoError(t, err)
	return sb
}

func TestABudgetRefusesWithATypedError(t *testing.T) {
	for budget, want := range map[*sandbox.Budget]sandbox.BudgetError{
		{Sandboxes: 2, Memory: sandbox.Unlimited}: {Resource: "sandboxes", Asked: 1, Free: 0, Total: 2},
		{Memory: 5 << 29, Overcommit: 1}: {Resource: "memory", Asked: 1 << 30, Free: 1 << 29,
			Total: 5 << 29},
		{Memory: 1 << 29}: {Resource: "memory", Asked: 1 << 30, Free: 0, Total: 2 << 30},
		{CPUs: 2, Overcommit: 2, Memory: sandbox.Unlimited}: {Resource: "CPUs", Asked: 1.5, Free: 1, Total: 4},
	} {
		engine := limitedFake()
		m := open(t, sandbox.Config{Budget: *budget}, engine)
		first, _ := create(t, m, sized(1, 1.5)), create(t, m, sized(1, 1.5))
		_, err := m.Create(t.Context(), sized(1, 1.5))
		assert.ErrorIs(t, err, sandbox.ErrOverBudget)
		refusal, _ := errors.AsType[*sandbox.BudgetError](err)
		assert.Equal(t, &want, refusal)
		assert.EqualValues(t, 2, engine.starts.Load())

		require.NoError(t, first.Close())
		engine.startErr = errors.New("broken")
		_, err = m.Create(t.Context(), sized(1, 1.5))
		require.ErrorIs(t, err, engine.startErr)
		engine.startErr = nil
		create(t, m, sized(1, 1.5))
	}
}

func TestABudgetMustMakeSense(t *testing.T) {
	for _, budget := range []sandbox.Budget{{Sandboxes: -1}, {Memory: -2}, {CPUs: math.NaN()}, {Overcommit: 0.5},
		{Overcommit: math.NaN()}} {
		_, err := sandbox.Open(t.Context(), sandbox.Config{Providers: []provider.Provider{limitedFake()},
			StateDir: t.TempDir(), Budget: budget})
		assert.ErrorIs(t, err, sandbox.ErrInvalid, "%+v", budget)
	}
}

func TestThoseWhoWaitAreServedInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := open(t, sandbox.Config{Budget: sandbox.Budget{Memory: 4 << 30, Overcommit: 1, Wait: true}}, limitedFake())
		_, err := m.Create(t.Context(), sized(5, 1))
		require.ErrorIs(t, err, sandbox.ErrOverBudget, "no wait would help")
		first := create(t, m, sized(3, 1))
		impatient, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = m.Create(impatient, sized(2, 1))
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorIs(t, err, sandbox.ErrOverBudget)

		served := make(chan sandbox.Sandbox, 2)
		for _, size := range []int64{4, 1} {
			go func() { served <- create(t, m, sized(size, 1)) }()
			synctest.Wait()
		}
		assert.Empty(t, served, "the small one would fit, but came later")
		for _, size := range []int64{4, 1} {
			require.NoError(t, first.Close())
			first = <-served
			assert.Equal(t, size<<30, first.Info().Limits.Memory)
		}
	})
}

func TestResizingIsHeldToTheBudgetAndTheCeiling(t *testing.T) {
	ceiling := &sandbox.Ceiling{Limits: sandbox.Limits{Memory: 8 << 30}}
	m := open(t, sandbox.Config{DefaultImage: "image", Ceiling: ceiling,
		Budget: sandbox.Budget{Memory: 4 << 30, Overcommit: 1}}, limitedFake())
	sb := create(t, m, sized(3, 1))
	assert.ErrorIs(t, sb.Resize(t.Context(), sandbox.Limits{Memory: 9 << 30}), sandbox.ErrOverCeiling)
	assert.ErrorIs(t, sb.Resize(t.Context(), sandbox.Limits{CPUs: 3}), sandbox.ErrOverCeiling)
	assert.ErrorIs(t, sb.Resize(t.Context(), sandbox.Limits{Memory: 5 << 30}), sandbox.ErrOverBudget)
	require.NoError(t, sb.Resize(t.Context(), sandbox.Limits{Memory: 1 << 30}))
	create(t, m, sized(3, 1))
	assert.ErrorIs(t, sb.Resize(t.Context(), sandbox.Limits{Memory: 2 << 30}), sandbox.ErrOverBudget)
}

func TestMemoryInUseIsHeldToTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		engine := limitedFake()
		m := open(t, sandbox.Config{Budget: sandbox.Budget{Memory: 1 << 30}}, engine)
		small := create(t, m, sized(1, 1))
		engine.last.Load().memory.Store(300 << 20)
		large := create(t, m, sized(1, 1))
		growing := engine.last.Load()
		growing.memory.Store(710 << 20)
		time.Sleep(2 * time.Second)
		_, err := m.Create(t.Context(), sized(1, 1))
		assert.ErrorContains(t, err, "memory in use")
		require.NoError(t, large.Err())

		growing.memory.Store(800 << 20)
		time.Sleep(time.Second)
		assert.ErrorIs(t, large.Err(), sandbox.ErrOutOfMemory)
		assert.NoError(t, small.Err())
	})
}
