package core_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

var boundaries = []sandbox.Isolation{sandbox.Container, sandbox.UserKernel, sandbox.MicroVM, sandbox.Wasm}

// Every pair of engines, in both orders and with either one broken, against
// every set of boundaries, with and without a named provider.
func TestNoSpecIsRoutedOutsideItsSet(t *testing.T) {
	for _, a := range boundaries {
		for _, b := range boundaries {
			for broken := range 3 {
				engines := []*fakeEngine{newFake(a), newFake(b)}
				engines[1].name = "second"
				if broken < 2 {
					engines[broken].probeErr = errors.New("broken")
				}
				t.Run(fmt.Sprint(a, "/", b, "/", broken), func(t *testing.T) { checkEverySet(t, engines) })
			}
		}
	}
}

func checkEverySet(t *testing.T, engines []*fakeEngine) {
	m := open(t, sandbox.Config{DefaultImage: "image"}, engines...)
	for set := range sandbox.Isolation(16) {
		accepted := set
		if set == 0 {
			accepted = sandbox.UserKernel | sandbox.MicroVM | sandbox.Wasm
		}
		for _, named := range []string{"", engines[0].name, engines[1].name} {
			var want *fakeEngine
			for _, e := range engines {
				if want == nil && e.isolation&accepted != 0 && e.probeErr == nil && (named == "" || named == e.name) {
					want = e
				}
			}
			sb, err := m.Create(t.Context(), sandbox.Spec{Isolation: set, Provider: named})
			if want == nil {
				require.ErrorIs(t, err, sandbox.ErrNoProvider, "set %q, named %q", set, named)
				continue
			}
			require.NoError(t, err)
			require.Equal(t, want.name, sb.Info().Provider)
			require.Equal(t, want.isolation, sb.Info().Isolation)
			require.Equal(t, sb.Info().ID, want.config.Load().ID, "it is the engine that started it")
			require.NoError(t, sb.Close())
		}
	}
}

func TestTheWholeSpecMustBeMet(t *testing.T) {
	weak := newFake(sandbox.MicroVM)
	able := newFake(sandbox.UserKernel, provider.MemoryLimit, provider.Binds, provider.Users, provider.HostImage,
		provider.Ports)
	able.caps.Persistence = sandbox.Filesystem
	m := open(t, sandbox.Config{DefaultImage: "image"}, weak, able)
	for reason, spec := range map[string]sandbox.Spec{
		"persistence":  {Persistence: sandbox.Directory},
		"memory-limit": {Limits: sandbox.Limits{Memory: 1 << 30}},
		"binds":        {Binds: []sandbox.Bind{{Host: t.TempDir(), Guest: "/mnt"}}},
		"users":        {User: "app"},
		"host-image":   {Image: "host"},
		"ports":        {Require: []sandbox.Feature{provider.Ports}},
	} {
		route, err := m.Route(t.Context(), spec)
		require.NoError(t, err)
		assert.Equal(t, able.name, route.Provider)
		assert.Regexp(t, "not fake-microvm: .*"+reason, route.String())
	}
	assert.Zero(t, weak.starts.Load()+able.starts.Load(), "Route creates nothing")
}

func TestAFailedRouteNamesEachCauseAndRemedy(t *testing.T) {
	absent, limited := newFake(sandbox.MicroVM), newFake(sandbox.UserKernel)
	absent.probeErr = &provider.Obstacle{Reason: "it is not installed", Remedy: "install it"}
	limited.caps.Missing = map[sandbox.Feature]sandbox.Obstacle{provider.CPULimit: {Reason: "no cgroup",
		Remedy: "run as root"}}
	m := open(t, sandbox.Config{}, absent, limited, newFake(sandbox.Container))

	_, err := m.Create(t.Context(), sandbox.Spec{Image: "image", Limits: sandbox.Limits{CPUs: 1}})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	routeErr, ok := errors.AsType[*sandbox.RouteError](err)
	require.True(t, ok)
	assert.Len(t, routeErr.Rejected, 3)
	assert.EqualError(t, err, `sandbox: no provider meets the spec:
  not fake-microvm: it is not installed; install it
  not fake-user-kernel: the engine lacks the feature cpu-limit: no cgroup; run as root
  not fake-container: the engine's boundary is container, and only user-kernel,microvm,wasm is accepted; add container to the isolation if that is enough`)
}

func TestDefaultLimitsAreEnforcedOrListed(t *testing.T) {
	e := newFake(sandbox.Wasm, provider.MemoryLimit, provider.DiskLimit)
	sb, err := open(t, sandbox.Config{}, e).Create(t.Context(), sandbox.Spec{
		Image: "image", Limits: sandbox.Limits{Disk: sandbox.Unlimited, Processes: sandbox.Unlimited},
	})
	require.NoError(t, err)
	assert.Equal(t, sandbox.Limits{Memory: sandbox.DefaultLimits().Memory}, e.config.Load().Limits)
	assert.Equal(t, []sandbox.Feature{provider.CPULimit}, sb.Info().Unenforced)
}

func TestProbesAreLazyAndCached(t *testing.T) {
	excluded, first, later := newFake(sandbox.Container), newFake(sandbox.MicroVM), newFake(sandbox.Wasm)
	m := open(t, sandbox.Config{DefaultImage: "image"}, excluded, first, later)
	assert.Zero(t, first.probes.Load())
	var all sync.WaitGroup
	for range 8 {
		all.Go(func() {
			_, err := m.Route(t.Context(), sandbox.Spec{})
			assert.NoError(t, err)
		})
	}
	all.Wait()
	assert.Equal(t, []int32{0, 1, 0}, []int32{excluded.probes.Load(), first.probes.Load(), later.probes.Load()})
}

func TestAFailedStartDoesNotFallBack(t *testing.T) {
	failing, other, dir := newFake(sandbox.MicroVM), newFake(sandbox.UserKernel), t.TempDir()
	failing.startErr = errors.New("no luck")
	_, err := open(t, sandbox.Config{StateDir: dir}, failing, other).Create(t.Context(), sandbox.Spec{Image: "image"})
	assert.ErrorIs(t, err, failing.startErr)
	assert.Zero(t, other.starts.Load())
	assert.EqualValues(t, 2, failing.reclaims.Load(), "after the probe and after the start")
	assert.Empty(t, testenv.Leftovers(t, dir))
}
