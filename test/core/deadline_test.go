package core_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
)

func TestADeadlineCanBeMoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := open(t, sandbox.Config{}, limitedFake())
		spec := sandbox.Spec{Image: "image", Lifetime: time.Minute}
		extended, freed, began := create(t, m, spec), create(t, m, spec), time.Now()
		time.Sleep(59 * time.Second)
		require.NoError(t, extended.SetLifetime(time.Minute))
		require.NoError(t, freed.SetLifetime(0))
		assert.Equal(t, began.Add(119*time.Second), extended.Info().Deadline)
		<-extended.Done()
		assert.Equal(t, 119*time.Second, time.Since(began))
		assert.ErrorIs(t, extended.SetLifetime(time.Hour), sandbox.ErrExpired)
		assert.NoError(t, freed.Err())
		assert.ErrorIs(t, freed.SetLifetime(-1), sandbox.ErrInvalid)
	})
}

func TestOnlyUseDefersAnIdleTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sb := create(t, open(t, sandbox.Config{}, limitedFake()), sandbox.Spec{Image: "image", IdleTimeout: time.Minute})
		for range 3 {
			time.Sleep(59 * time.Second)
			_, err := sb.Processes(t.Context())
			require.NoError(t, err)
		}
		used := time.Now()
		time.Sleep(30 * time.Second)
		_, err := sb.Usage(t.Context())
		require.NoError(t, err)
		<-sb.Done()
		assert.Equal(t, time.Minute, time.Since(used))
		assert.ErrorIs(t, sb.Err(), sandbox.ErrExpired)
	})
}
