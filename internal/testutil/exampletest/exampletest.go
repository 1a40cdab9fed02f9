// Package exampletest sets up the examples that need a Linux guest.
package exampletest

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

// Config returns a manager's configuration with one engine: Firecracker or Kubernetes if the build tag says so, and
// otherwise gVisor.
func Config(t *testing.T) sandbox.Config {
	testenv.NeedRoot(t)
	return sandbox.Config{
		Providers: []provider.Provider{newProvider(t)}, StateDir: testenv.TempDir(t), CacheDir: testenv.CacheDir(t),
		KillGrace: time.Minute, // an emulated host is slow
	}
}

// Image writes an image that has busybox as /bin/sh and the given files, and returns its reference.
func Image(t *testing.T, files ...imagetest.Entry) string {
	busybox, err := os.ReadFile(testenv.Tool(t, "busybox"))
	require.NoError(t, err)
	files = append(files, imagetest.File("bin/sh", 0o755, string(busybox)))
	return imagetest.Write(t, imagetest.Image{Layers: [][]byte{imagetest.Tar(t, files...)}})
}
