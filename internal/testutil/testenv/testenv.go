// Package testenv finds what tests need on this machine.
package testenv

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// Strict names the variable that turns every skip into a failure.
const Strict = "SANDBOX_TEST_STRICT"

// Skip skips a test for something that the machine lacks, or fails it if [Strict] is set.
func Skip(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv(Strict) != "" {
		t.Fatalf("cannot run, and %s is set: %s", Strict, fmt.Sprintf(format, args...))
	}
	t.Skipf(format, args...)
}

func toolsDir() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..", "..", ".tools")
}

// Tool returns the path of a program that scripts/setup installs.
func Tool(t testing.TB, name string) string {
	t.Helper()
	for _, candidate := range []string{name, filepath.Join(toolsDir(), "bin", name)} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	Skip(t, "%s is not installed; run scripts/setup", name)
	return ""
}

// Image returns the path of a file that scripts/setup prepares.
func Image(t testing.TB, name string) string {
	t.Helper()
	return prepared(t, "images", name)
}

var copyingImage sync.Mutex

// DirImage returns a reference to a root directory that scripts/setup builds.
func DirImage(t testing.TB, name string) string {
	t.Helper()
	dir := Image(t, name)
	if mounts, _ := os.ReadFile("/proc/mounts"); os.Getenv("SANDBOX_TEST_PREBUILT") == "" || !bytes.Contains(mounts, []byte(" virtiofs ")) {
		return "dir:" + dir
	}
	// The emulated host's checkout has no id-mapped mounts, so its own disk gets a copy.
	copyingImage.Lock()
	defer copyingImage.Unlock()
	copied := filepath.Join(os.TempDir(), "sandboxtest-image-"+name)
	if _, err := os.Stat(copied); err != nil {
		if output, err := exec.CommandContext(t.Context(), "cp", "-a", dir, copied).CombinedOutput(); err != nil {
			t.Fatalf("copy the image: %v: %s", errors.Join(err, os.RemoveAll(copied)), output)
		}
	}
	return "dir:" + copied
}

// SDK returns a path among the official clients that scripts/setup installs.
func SDK(t testing.TB, name string) string {
	t.Helper()
	return prepared(t, "sdks", name)
}

// Peer returns the path of a program that the benchmarks compare with.
func Peer(t testing.TB, name string) string {
	t.Helper()
	return prepared(t, "peers", name)
}

func prepared(t testing.TB, dir, name string) string {
	t.Helper()
	path := filepath.Join(toolsDir(), dir, name)
	if _, err := os.Stat(path); err != nil {
		Skip(t, "%s is missing; run scripts/setup", name)
	}
	return path
}

// NeedRoot skips a test unless it runs as root on Linux.
func NeedRoot(t testing.TB) {
	t.Helper()
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		Skip(t, "needs root on Linux")
	}
}

// CacheDir outlives the test, so that modules and the agent are compiled once.
func CacheDir(t testing.TB) string {
	dir, err := os.UserCacheDir()
	if err != nil {
		return TempDir(t)
	}
	// A test may fill it with no manager, and the next manager would then take it for someone else's.
	opened, err := state.Open(TempDir(t), filepath.Join(dir, "sandboxtest"))
	if err != nil {
		t.Fatal(err)
	}
	return opened.Cache
}

// TempDir is like [testing.T.TempDir], for trees that may be deep or read-only.
func TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "sandboxtest-")
	if err == nil {
		dir, err = hostfs.Resolve(dir)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := hostfs.RemoveAll(dir); err != nil {
			t.Error(err)
		}
	})
	return dir
}

// Leftovers lists the sandboxes that a state directory still has a trace of.
func Leftovers(t testing.TB, stateDir string) (names []string) {
	t.Helper()
	entries, err := os.ReadDir(filepath.Join(stateDir, "sandboxes"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		t.Fatal(err)
	}
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// MemoryDir is like TempDir, on a tmpfs where there is one.
func MemoryDir(t testing.TB) string {
	dir, err := os.MkdirTemp("/dev/shm", "sandboxtest-")
	if err != nil {
		return TempDir(t)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}
