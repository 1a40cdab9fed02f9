package runc_test

import (
	"context"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
)

func TestAHostileAgentCostsOnlyItsOwnSandbox(t *testing.T) {
	testenv.NeedRoot(t)
	double, stateDir := filepath.Join(testenv.TempDir(t), "agent"), testenv.TempDir(t)
	require.NoError(t, gobuild.Build(t.Context(), "./testdata/hostileagent", double, false))
	require.NoError(t, os.Chmod(double, 0o755))
	m, err := sandbox.Open(t.Context(), sandbox.Config{
		Providers: []provider.Provider{runc.New(runc.Options{Agent: double})}, StateDir: stateDir, KillGrace: time.Second,
	})
	require.NoError(t, err)
	defer m.Close()
	spec := sandbox.Spec{Isolation: sandbox.Container, Image: exampletest.Image(t)}
	neighbour, err := m.Create(t.Context(), spec)
	require.NoError(t, err)

	manners := []string{"malformed", "oversized", "endless-answer", "endless-streams", "endless-strays", "silent"}
	for _, manner := range manners {
		t.Run(manner, func(t *testing.T) {
			sb, err := m.Create(t.Context(), spec)
			require.NoError(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err = sb.Exec(ctx, sandbox.Cmd{Args: []string{"turn:" + manner + "!"}})
			assert.ErrorIs(t, err, sandbox.ErrDead)
			t.Log(err)
			require.NoError(t, sb.Close())
			assert.Empty(t, testenv.HostLeftovers(sb.Info().ID))

			result, err := neighbour.Exec(t.Context(), sandbox.Cmd{Args: []string{"sh", "-c", "echo ok"}})
			require.NoError(t, err)
			assert.Equal(t, "ok\n", string(result.Stdout))
		})
	}
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	assert.Less(t, stats.HeapAlloc, uint64(256<<20))
}
