package core_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/provider"
)

var withContainers = []sandbox.Feature{provider.Containers}

func TestContainersTakeEffectOnlyOnRequest(t *testing.T) {
	engine := newFake(sandbox.UserKernel, provider.Containers)
	m := open(t, sandbox.Config{DefaultImage: "default"}, engine)
	for _, required := range [][]sandbox.Feature{nil, withContainers} {
		sb, err := m.Create(t.Context(), sandbox.Spec{Require: required})
		require.NoError(t, err)
		assert.Equal(t, required != nil, engine.config.Load().Containers)
		require.NoError(t, sb.Close())
	}
}

func TestACeilingMustAllowContainers(t *testing.T) {
	route := func(ceiling sandbox.Ceiling) error {
		engine := newFake(sandbox.UserKernel, provider.Containers)
		m := open(t, sandbox.Config{DefaultImage: "default", Ceiling: &ceiling}, engine)
		_, err := m.Route(t.Context(), sandbox.Spec{Require: withContainers})
		return err
	}
	assert.ErrorIs(t, route(sandbox.Ceiling{AllowNewPrivileges: true}), sandbox.ErrOverCeiling)
	assert.NoError(t, route(sandbox.Ceiling{Containers: true}))
}

func TestContainersWithMemoryGoToAnEngineThatSavesBoth(t *testing.T) {
	lossy, whole := newFake(sandbox.UserKernel, provider.Containers), newFake(sandbox.MicroVM, provider.Containers)
	lossy.caps.Persistence = sandbox.Memory
	lossy.caps.NoMemoryWithContainers = provider.Obstacle{Reason: "it loses bridges"}
	whole.caps.Persistence = sandbox.Memory
	m := open(t, sandbox.Config{DefaultImage: "default"}, lossy, whole)
	route := func(persistence sandbox.Persistence, required []sandbox.Feature) sandbox.Route {
		found, err := m.Route(t.Context(), sandbox.Spec{Name: "a", Persistence: persistence, Require: required})
		require.NoError(t, err)
		return found
	}
	assert.Equal(t, lossy.name, route(sandbox.Memory, nil).Provider)
	assert.Equal(t, lossy.name, route(sandbox.Filesystem, withContainers).Provider)
	both := route(sandbox.Memory, withContainers)
	assert.Equal(t, whole.name, both.Provider)
	assert.Contains(t, both.String(), "it loses bridges")
}

func TestTheRecordSaysThatContainersCanHideFromTheAgent(t *testing.T) {
	for observer, canHide := range map[string]bool{"agent": true, "sentry": false} {
		engine := newFake(sandbox.MicroVM, provider.Containers)
		engine.tracing = provider.Tracing{Observer: observer, Coverage: "complete"}
		m := open(t, sandbox.Config{DefaultImage: "default"}, engine)
		sb, err := m.Create(t.Context(), sandbox.Spec{Require: withContainers})
		require.NoError(t, err)
		require.NoError(t, sb.Close())
		ready := recordsOf(t, m, sb.Info().Log)[1]
		require.Equal(t, audit.Ready, ready.Kind)
		assert.Equal(t, canHide, strings.Contains(ready.Run.Tracing.Detail, "can hide programs"), observer)
	}
}

func TestContainersRuleOutAProtectedAgent(t *testing.T) {
	engine := newFake(sandbox.UserKernel, provider.Containers, provider.ProtectedInit)
	m := open(t, sandbox.Config{DefaultImage: "default"}, engine)
	_, err := m.Create(t.Context(), sandbox.Spec{Require: []sandbox.Feature{provider.Containers, provider.ProtectedInit}})
	assert.ErrorContains(t, err, "the guest's root can end the agent")
	_, err = m.Route(t.Context(), sandbox.Spec{Require: []sandbox.Feature{provider.ProtectedInit}})
	assert.NoError(t, err)
}
