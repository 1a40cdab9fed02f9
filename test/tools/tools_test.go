//go:build sandbox_tools && linux

package tools

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
)

const layoutName = "tools-layout"

// An engine is a manager that has one provider.
type engine struct {
	*sandbox.Manager
	name string
	caps provider.Capabilities
	// spec has the engine and the image.
	spec sandbox.Spec
}

// besideTest returns the path of something that withoutRoot has copied for the ordinary user.
func besideTest(t *testing.T, name string) string {
	self, err := os.Executable()
	require.NoError(t, err)
	return filepath.Join(filepath.Dir(self), name)
}

func onEachEngine(t *testing.T, test func(*testing.T, engine)) {
	image := "oci:" + besideTest(t, layoutName)
	if os.Geteuid() == 0 {
		image = "dir:" + testenv.Image(t, "tools")
	}
	for _, p := range []sandbox.Provider{runc.New(runc.Options{}), gvisor.New(gvisor.Options{})} {
		t.Run(p.Name(), func(t *testing.T) {
			m, err := sandbox.Open(t.Context(), sandbox.Config{
				Providers: []sandbox.Provider{p}, StateDir: testenv.TempDir(t), CacheDir: testenv.CacheDir(t),
				MemoryDir: testenv.MemoryDir(t),
			})
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, m.Close()) })
			statuses, err := m.Providers(t.Context())
			require.NoError(t, err)
			require.Nil(t, statuses[0].Obstacle)
			caps := statuses[0].Capabilities
			require.Equal(t, testenv.RequiredPersistence[testenv.RowOf(p.Name())], caps.Persistence, caps.NoMorePersistence)
			test(t, engine{m, p.Name(), caps, sandbox.Spec{Isolation: p.Isolation(), Image: image}})
		})
	}
}

// withoutRoot runs test as an ordinary user, who gets the engines, the image and files.
func withoutRoot(t *testing.T, test func(*testing.T), files ...string) {
	if os.Geteuid() == 0 {
		runsc := testenv.Tool(t, "runsc")
		files = append(files, testenv.Tool(t, "runc"), runsc, filepath.Join(filepath.Dir(runsc), "gvisor-bin"),
			testenv.Image(t, layoutName))
	}
	testenv.RunRootless(t, test, files...)
}
