//go:build soak

package power

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
)

const (
	// configVariable names the environment variable that holds the path of the ownerConfig. Its prefix makes
	// scripts/in-vm pass it on.
	configVariable = "SANDBOX_POWER_ORDERS"
	// namedDir is in the sandbox's own files, and volumeDir is its volume.
	namedDir, volumeDir = "/named", "/volume"
	// slowHostTimeout replaces the timeouts that an emulated host would miss.
	slowHostTimeout = 20 * time.Minute
)

// ownerConfig tells the owner what to do in one boot of the emulated host.
type ownerConfig struct {
	Engine, Image string
	IsFirst       bool
	// Args and Input are the writer's.
	Args  []string
	Input string
}

var providers = map[string]provider.Provider{
	"runc":        runc.New(runc.Options{}),
	"gvisor":      gvisor.New(gvisor.Options{}),
	"firecracker": firecracker.New(firecracker.Options{BootTimeout: slowHostTimeout}),
}

// runAsOwner runs in the emulated host. It uses the sandbox as any program would after a restart.
func runAsOwner(t *testing.T, configFile string) {
	text, err := os.ReadFile(configFile)
	require.NoError(t, err)
	var o ownerConfig
	require.NoError(t, json.Unmarshal(text, &o))
	ctx := t.Context()
	m, err := sandbox.Open(ctx, sandbox.Config{
		Providers: []provider.Provider{providers[o.Engine]}, StateDir: "/disk/state", SaveTimeout: slowHostTimeout,
	})
	require.NoError(t, err)
	for _, recovery := range m.Recovered() {
		require.NoError(t, recovery.Err)
	}

	const name = "writer"
	var sb sandbox.Sandbox
	if o.IsFirst {
		sb, err = m.Create(ctx, sandbox.Spec{
			Isolation: providers[o.Engine].Isolation(), Image: o.Image,
			Name: name, Persistence: sandbox.Filesystem,
			Limits: sandbox.Limits{Memory: 256 << 20, CPUs: 1},
			Mounts: []sandbox.Mount{{Path: volumeDir, Volume: "beside"}},
		})
	} else {
		sb, err = m.Resume(ctx, name, sandbox.Spec{})
	}
	require.NoError(t, err)
	result, err := sb.Exec(ctx, sandbox.Cmd{
		Args: o.Args, Stdin: strings.NewReader(o.Input), Stdout: os.Stdout, Stderr: os.Stderr,
	})
	require.NoError(t, err)
	require.Zero(t, result.ExitCode)
	require.NoError(t, m.Close())
}
