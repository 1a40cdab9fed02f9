//go:build sandbox_containers && linux

package containers

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// runCases runs the cases that every engine must pass.
func runCases(t *testing.T, w *world) {
	t.Run("Docker", func(t *testing.T) { docker(t, w) })
	t.Run("Podman", func(t *testing.T) { podman(t, w) })
	t.Run("Memory", func(t *testing.T) { memory(t, w) })
	t.Run("DevicesAreNotSaved", func(t *testing.T) { devicesAreNotSaved(t, w) })
	t.Run("OnlyOnRequest", func(t *testing.T) { onlyOnRequest(t, w) })
}

func TestGvisor(t *testing.T) {
	testenv.NeedRoot(t)
	w := newWorld(t, gvisor.New(gvisor.Options{}), testenv.Image(t, layoutName), sandbox.Filesystem)
	runCases(t, w)
	t.Run("Testcontainers", func(t *testing.T) { testcontainers(t, w) })
	t.Run("Binds", func(t *testing.T) { binds(t, w) })
}

func TestGvisorRootless(t *testing.T) {
	var files []string
	if os.Geteuid() == 0 {
		runsc := testenv.Tool(t, "runsc")
		files = []string{
			runsc, filepath.Join(filepath.Dir(runsc), "gvisor-bin"), testenv.Tool(t, "docker-registry"),
			testenv.Image(t, layoutName),
		}
	}
	testenv.RunRootless(t, func(t *testing.T) {
		self, err := os.Executable()
		require.NoError(t, err)
		w := newWorld(t, gvisor.New(gvisor.Options{}), filepath.Join(filepath.Dir(self), layoutName), sandbox.Filesystem)
		runCases(t, w)
		t.Run("Binds", func(t *testing.T) { binds(t, w) })
	}, files...)
}

func TestFirecracker(t *testing.T) {
	testenv.NeedRoot(t)
	runCases(t, newWorld(t, firecracker.New(firecracker.Options{}), testenv.Image(t, layoutName), sandbox.Memory))
}
