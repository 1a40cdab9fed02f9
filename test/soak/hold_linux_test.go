//go:build soak

package soak

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

func TestManyAtOnce(t *testing.T) {
	testenv.NeedRoot(t)
	stateDir, image := testenv.TempDir(t), exampletest.Image(t)
	m := open(t, stateDir)
	defer m.Close()
	_, err := m.Providers(t.Context())
	require.NoError(t, err)
	collect := func() {
		_, err := m.Collect(t.Context())
		require.NoError(t, err)
	}
	collect()
	process, host := countOwn(), countHost(stateDir)

	const gvisors, containers = 200, 500
	all := make([]sandbox.Sandbox, gvisors+containers)
	each := func(work func(i int) error) {
		var group errgroup.Group
		group.SetLimit(8)
		for i := range all {
			group.Go(func() error { return work(i) })
		}
		require.NoError(t, group.Wait())
	}
	each(func(i int) (err error) {
		spec := sandbox.Spec{Isolation: sandbox.Container, Image: image, Limits: limits}
		if i < gvisors {
			spec.Isolation = sandbox.UserKernel
		}
		all[i], err = m.Create(t.Context(), spec)
		if err == nil {
			_, err = all[i].Exec(t.Context(), shell(fmt.Sprint("echo ", i, " >/own")))
		}
		return err
	})
	require.Len(t, m.Find(nil), len(all))
	memory := map[string]int64{}
	for i, sb := range all {
		result, err := sb.Exec(t.Context(), shell("cat /own"))
		require.NoError(t, err)
		assert.Equal(t, fmt.Sprintln(i), string(result.Stdout))
		usage, err := sb.Usage(t.Context())
		require.NoError(t, err)
		memory[sb.Info().Provider] += usage.Memory
	}
	t.Logf("%+v, %+v; bytes in use: %v", countOwn(), countHost(stateDir), memory)

	each(func(i int) error { return all[i].Close() })
	hostSettles(t, host, stateDir, collect)
	settles(t, process, countOwn)
}
