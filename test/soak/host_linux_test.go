//go:build soak

package soak

import (
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
)

var limits = sandbox.Limits{Memory: 64 << 20, Disk: 64 << 20}

func open(t *testing.T, stateDir string) *sandbox.Manager {
	m, err := sandbox.Open(t.Context(), sandbox.Config{
		Providers: []provider.Provider{
			runc.New(runc.Options{}), gvisor.New(gvisor.Options{Binary: testenv.Tool(t, "runsc")}),
		},
		StateDir: stateDir, CacheDir: testenv.CacheDir(t),
		Audit: audit.Options{Retention: time.Nanosecond}, // so that only a leak outlasts a collection
	})
	require.NoError(t, err)
	return m
}

func shell(script string) sandbox.Cmd { return sandbox.Cmd{Args: []string{"sh", "-c", script}} }

// processCounts counts what this process holds.
type processCounts struct{ Descriptors, Goroutines, Children int }

func countOwn() processCounts {
	files, _ := os.ReadDir("/proc/self/fd")
	return processCounts{len(files), runtime.NumGoroutine(), len(testenv.Descendants(os.Getpid()))}
}

// hostCounts counts what sandboxes can leave on a machine that runs no others.
type hostCounts struct {
	Processes, Mounts, Cgroups, LoopDevices int
	StateBytes                              int64
}

func countHost(stateDir string) (c hostCounts) {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range processes {
		// A mount in a private namespace lives only as long as a process there.
		mounts, _ := os.ReadFile(dir + "/mountinfo")
		command, _ := os.ReadFile(dir + "/cmdline")
		hasMount := strings.Contains(string(mounts), "/dev/shm/rootfs") ||
			strings.Contains(string(mounts), "/dev/.sandbox-agent")
		isEngine := strings.HasPrefix(string(command), "runsc") || strings.HasPrefix(string(command), "sandbox-agent")
		if hasMount || isEngine {
			c.Processes++
		}
	}
	c.Mounts = strings.Count(testenv.ReadProc(os.Getpid(), "mountinfo"), "\n")
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	c.LoopDevices = len(loops)
	_ = filepath.WalkDir("/sys/fs/cgroup", func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && strings.HasPrefix(entry.Name(), "sandbox-") {
			c.Cgroups++
		}
		return nil
	})
	for _, size := range sizesIn(stateDir) {
		c.StateBytes += size
	}
	return c
}

// timeStamps are the files that hold a time, and so vary in length.
var timeStamps = []string{"collected", "retention"}

func sizesIn(dir string) map[string]int64 {
	sizes := map[string]int64{}
	_ = filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() && !slices.Contains(timeStamps, info.Name()) {
			sizes[strings.TrimPrefix(path, dir)] = info.Size()
		}
		return nil
	})
	return sizes
}

// hostSettles collects again while it waits, since a collection spares a draft that is under a minute old.
func hostSettles(t *testing.T, baseline hostCounts, stateDir string, collect func()) {
	count := func() hostCounts {
		collect()
		return countHost(stateDir)
	}
	if !settles(t, baseline, count) {
		t.Log("the state directory holds", sizesIn(stateDir))
	}
}

// settles waits, since the kernel and the runtime free some things a moment later.
func settles[T comparable](t *testing.T, baseline T, count func() T) bool {
	for deadline := time.Now().Add(time.Minute); count() != baseline && time.Now().Before(deadline); {
		time.Sleep(100 * time.Millisecond)
	}
	t.Logf("began at %+v", baseline)
	return assert.Equal(t, baseline, count())
}
