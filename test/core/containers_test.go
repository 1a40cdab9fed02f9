package core_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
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
