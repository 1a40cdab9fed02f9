package gvisor

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func TestThePanicOfASentryAtBootIsShown(t *testing.T) {
	testenv.NeedRoot(t)
	// In the agent's place, this makes the one call at which a sentry under test panics.
	source, agent := filepath.Join(t.TempDir(), "main.go"), filepath.Join(testenv.TempDir(t), "panic")
	program := fmt.Sprintf(`package main; import "syscall"; func main() { syscall.Syscall(%d, 0, 0, 0) }`, afsSyscall)
	require.NoError(t, os.WriteFile(source, []byte(program), 0o600))
	require.NoError(t, gobuild.Build(t.Context(), source, agent, false))
	fragile := runsc
	fragile.Adapt = func(l *container.Launch) error {
		err := adapt(l)
		l.Runtime = append(l.Runtime, "--TESTONLY-afs-syscall-panic")
		l.Plan.GuestAgent = agent
		return err
	}
	for _, binary := range []string{"runsc", "runsc-older"} {
		engine := container.New(fragile, container.Options{Binary: testenv.Tool(t, binary)})
		_, err := engine.Probe(t.Context(), provider.Dirs{Work: testenv.TempDir(t), Cache: testenv.TempDir(t)})
		require.ErrorContains(t, err, "panic: User workload triggered a panic")
		assert.Less(t, len(err.Error()), 3000)
	}
}

const afsSyscall = 183 // on amd64
