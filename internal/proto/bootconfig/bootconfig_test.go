package bootconfig

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAConfigSurvivesTheCommandLine(t *testing.T) {
	full := Config{
		LayersPerDisk: []int{1, 12}, HasBase: true, AllowNewPrivileges: true, OnlyChanges: true, Unjournalled: true,
		Memory: 1 << 33, Processes: 32, CPUs: 0.5, Channel: "/dev/vport2p1", Containers: true,
	}
	for _, want := range []Config{{}, full} {
		args := strings.Fields(strings.Join(want.Args(), " "))
		require.Equal(t, "boot", args[0])
		got, err := Parse(args[1:])
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestAnOlderAgentIsNotToldOfContainers(t *testing.T) {
	assert.NotContains(t, strings.Join(Config{}.Args(), " "), containersFlag)
}

func TestALayerCountMustBeANumber(t *testing.T) {
	assert.ErrorContains(t, new(counts).Set("1,many"), `"many"`)
}
