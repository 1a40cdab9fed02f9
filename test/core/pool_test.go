package core_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
)

func newPool(t *testing.T, m *sandbox.Manager, cfg sandbox.PoolConfig) *sandbox.Pool {
	t.Helper()
	cfg.Spec.Image, cfg.Spec.Limits.Memory = "image", 64<<20
	pool, err := m.NewPool(t.Context(), cfg)
	require.NoError(t, err)
	return pool
}

func claim(t *testing.T, pool *sandbox.Pool) sandbox.Sandbox {
	t.Helper()
	sb, err := pool.Claim(t.Context(), sandbox.Claim{})
	require.NoError(t, err)
	return sb
}

func TestAPoolFollowsDemand(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := open(t, sandbox.Config{}, limitedFake())
		slow := func(context.Context, sandbox.Sandbox) error {
			time.Sleep(time.Second)
			return nil
		}
		pool := newPool(t, m, sandbox.PoolConfig{Min: 1, Max: 3, WarmUp: slow, Spec: sandbox.Spec{Lifetime: time.Hour}})
		require.NoError(t, pool.Ready(t.Context()))
		time.Sleep(2 * time.Hour)
		assert.Empty(t, m.Find(nil), "a member is nobody's")
		for range 5 {
			go claim(t, pool)
		}
		time.Sleep(10 * time.Second)
		assert.Equal(t, sandbox.PoolStats{Idle: 3, Target: 3, Hits: 1, Misses: 4}, pool.Stats())
		assert.Len(t, m.Find(nil), 5, "a lifetime counts from the claim")

		time.Sleep(2 * time.Hour)
		list, err := m.List(t.Context(), nil)
		require.NoError(t, err)
		require.Len(t, list, 1)
		assert.Equal(t, sandbox.Pooled, list[0].State)
	})
}

func TestAPoolReplacesTheDeadAndBacksOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		engine, broken := limitedFake(), errors.New("broken")
		var fails atomic.Bool
		var reports atomic.Int32
		m := open(t, sandbox.Config{OnEvent: func(event sandbox.Event) {
			if event.Kind == sandbox.EventRefillFailed && errors.Is(event.Err, broken) {
				reports.Add(1)
			}
		}}, engine)
		pool := newPool(t, m, sandbox.PoolConfig{Min: 1, WarmUp: func(context.Context, sandbox.Sandbox) error {
			if fails.Load() {
				return broken
			}
			return nil
		}})
		require.NoError(t, pool.Ready(t.Context()))
		fails.Store(true)
		require.NoError(t, engine.last.Load().Close())
		time.Sleep(5 * time.Minute)
		assert.InDelta(t, 17, reports.Load(), 3)
		assert.ErrorIs(t, pool.Ready(t.Context()), broken)
		_, err := pool.Claim(t.Context(), sandbox.Claim{})
		assert.ErrorIs(t, err, broken)

		fails.Store(false)
		require.NoError(t, pool.Ready(t.Context()))
		assert.NoError(t, pool.Stats().Err)
	})
}

func TestIdleMembersGiveWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := open(t, sandbox.Config{Budget: sandbox.Budget{Sandboxes: 2}}, limitedFake())
		pool := newPool(t, m, sandbox.PoolConfig{Min: 2})
		require.NoError(t, pool.Ready(t.Context()))
		first, _ := create(t, m, sized(1, 1)), claim(t, pool)
		_, err := pool.Claim(t.Context(), sandbox.Claim{})
		assert.ErrorIs(t, err, sandbox.ErrOverBudget)
		require.NoError(t, first.Close())
		time.Sleep(time.Second)
		assert.Equal(t, 1, pool.Stats().Idle)
	})
}

func TestABadClaimCostsNoMember(t *testing.T) {
	m := open(t, sandbox.Config{DefaultImage: "image",
		Ceiling: &sandbox.Ceiling{Egress: egress.Policy{Deny: []string{"bad.test"}}}}, limitedFake())
	pool := newPool(t, m, sandbox.PoolConfig{Min: 1})
	require.NoError(t, pool.Ready(t.Context()))
	for want, claims := range map[error][]sandbox.Claim{
		sandbox.ErrInvalid: {{Name: "needs-persistence"}, {Namespace: "../x"}, {Env: map[string]string{"A=": ""}},
			{Labels: map[string]string{"a": "\n"}}, {Lifetime: -1}},
		sandbox.ErrOverCeiling: {{Egress: egress.Policy{Allow: []string{"api.test"}}}},
		errors.ErrUnsupported:  {{Mounts: []sandbox.Mount{{Path: "/m"}}}},
	} {
		for _, bad := range claims {
			_, err := pool.Claim(t.Context(), bad)
			assert.ErrorIs(t, err, want, "%+v", bad)
		}
	}
	assert.Equal(t, sandbox.PoolStats{Idle: 1, Target: 1}, pool.Stats())

	for _, bad := range []sandbox.PoolConfig{{}, {Min: -1}, {Min: 2, Max: 1},
		{Min: 1, Spec: sandbox.Spec{Mounts: []sandbox.Mount{{Path: "/v", Volume: "v"}}}}} {
		assert.ErrorIs(t, pool.Update(t.Context(), bad), sandbox.ErrInvalid, "%+v", bad)
	}
	sb := claim(t, pool)
	require.NoError(t, pool.Close())
	assert.NoError(t, sb.Err())
	_, err := pool.Claim(t.Context(), sandbox.Claim{})
	assert.ErrorIs(t, err, sandbox.ErrClosed)
}

func TestTheWaitInAPoolIsNotIdleTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := newPool(t, open(t, sandbox.Config{}, limitedFake()), sandbox.PoolConfig{
			Min: 1, Spec: sandbox.Spec{IdleTimeout: time.Minute},
			WarmUp: func(_ context.Context, sb sandbox.Sandbox) error { return sb.SetLifetime(time.Second) },
		})
		time.Sleep(time.Hour)
		sb := claim(t, pool)
		time.Sleep(59 * time.Second)
		assert.NoError(t, sb.Err())
		assert.Equal(t, 1, pool.Stats().Hits)
	})
}

func TestAClaimThatWaitsFollowsThePool(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := open(t, sandbox.Config{Budget: sandbox.Budget{Sandboxes: 1, Wait: true}}, limitedFake())
		blocker, pool := create(t, m, sized(1, 1)), newPool(t, m, sandbox.PoolConfig{Max: 1})
		served := make(chan sandbox.Sandbox)
		go func() { served <- claim(t, pool) }()
		synctest.Wait()
		require.NoError(t, pool.Update(t.Context(), sandbox.PoolConfig{Max: 1, Spec: sandbox.Spec{Image: "newer"}}))
		require.NoError(t, blocker.Close())
		assert.Contains(t, (<-served).Info().Image, "newer")

		refused := make(chan error)
		go func() {
			_, err := pool.Claim(t.Context(), sandbox.Claim{})
			refused <- err
		}()
		synctest.Wait()
		require.NoError(t, pool.Close())
		assert.ErrorIs(t, <-refused, sandbox.ErrClosed)
	})
}

func TestFillingAPoolEndsNoTenant(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		engine := limitedFake()
		m := open(t, sandbox.Config{Budget: sandbox.Budget{Memory: 1000 << 20}}, engine)
		tenant := create(t, m, sized(1, 1))
		engine.last.Load().memory.Store(700 << 20)
		newPool(t, m, sandbox.PoolConfig{Min: 1, WarmUp: func(ctx context.Context, _ sandbox.Sandbox) error {
			engine.last.Load().memory.Store(400 << 20)
			<-ctx.Done()
			return nil
		}})
		time.Sleep(time.Minute)
		assert.NoError(t, tenant.Err())
		assert.EqualValues(t, 2, engine.starts.Load(), "the member was recalled, and not tried again")
	})
}

func TestFindNeverGivesAnotherNamespacesClaim(t *testing.T) {
	m := open(t, sandbox.Config{}, limitedFake())
	pool, done := newPool(t, m, sandbox.PoolConfig{Min: 2}), make(chan struct{})
	go func() {
		defer close(done)
		for range 300 {
			sb, err := pool.Claim(t.Context(), sandbox.Claim{Namespace: "tenant"})
			if assert.NoError(t, err) {
				sb.Close()
			}
		}
	}()
	for {
		select {
		case <-done:
			return
		default:
			assert.Empty(t, m.Find(nil))
		}
	}
}
