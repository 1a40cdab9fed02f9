package core_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

func TestOnlyAFirstPolicyWaitsForACheckpointAndNoLongerThanItsContext(t *testing.T) {
	m, engine := openState(t, testenv.TempDir(t))
	sb := must(m.Create(t.Context(), sandbox.Spec{Image: "testdata/hello.wasm"}))
	setDuringCheckpoint := func(wait time.Duration) (err error) {
		engine.duringCheckpoint = func() {
			ctx, cancel := context.WithTimeout(t.Context(), wait)
			defer cancel()
			err = sb.SetEgress(ctx, egress.Policy{Allow: []string{"api.test"}})
		}
		must(sb.Snapshot(t.Context(), sandbox.SnapshotOptions{Memory: true}))
		return err
	}

	assert.ErrorIs(t, setDuringCheckpoint(50*time.Millisecond), context.DeadlineExceeded)
	require.NoError(t, sb.SetEgress(t.Context(), egress.Policy{Allow: []string{"cdn.test"}}))
	assert.NoError(t, setDuringCheckpoint(time.Minute))
}
