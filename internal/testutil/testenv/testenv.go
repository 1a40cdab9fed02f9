// Package testenv finds the tools and images that tests need on this machine, gives tests their
// directories, and looks for what a sandbox has left on the host.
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

// toolsDir returns the directory into which scripts/setup installs.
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
	return installedPath(t, "images", name)
}

// imageCopyMu is held while DirImage checks for its copy of an image, and makes the copy.
var imageCopyMu sync.Mutex

// DirImage returns a reference to a root directory that scripts/setup builds.
func DirImage(t testing.TB, name string) string {
	t.Helper()
	dir := Image(t, name)
	mounts, _ := os.ReadFile("/proc/mounts")
	inEmulatedHost := os.Getenv("SANDBOX_TEST_PREBUILT") != "" && bytes.Contains(mounts, []byte(" virtiofs "))
	if !inEmulatedHost {
		return "dir:" + dir
	}
	// The emulated host's checkout has no id-mapped mounts, so its own disk gets a copy.
	imageCopyMu.Lock()
	defer imageCopyMu.Unlock()
	copied := filepath.Join(os.TempDir(), "sandboxtest-image-"+name)
	if _, err := os.Stat(copied); err != nil {
		if output, err := exec.CommandContext(t.Context(), "cp", "-a", dir, copied).CombinedOutput(); err != nil {
			removeErr := os.RemoveAll(copied)
			t.Fatalf("copy the image: %v: %s", errors.Join(err, removeErr), output)
		}
	}
	return "dir:" + copied
}

// SDK returns a path among the official clients that scripts/setup installs.
func SDK(t testing.TB, name string) string {
	t.Helper()
	return installedPath(t, "sdks", name)
}

// Peer returns the path of a program that the benchmarks compare with.
func Peer(t testing.TB, name string) string {
	t.Helper()
	return installedPath(t, "peers", name)
}

// installedPath returns the path of something that scripts/setup puts in dir, and skips the test if the path is
// missing.
func installedPath(t testing.TB, dir, name string) string {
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

// CacheDir returns a cache directory that outlives the test, so that modules and the agent are compiled once.
func CacheDir(t testing.TB) string {
	dir, err := os.UserCacheDir()
	if err != nil {
		return TempDir(t)
	}
	// Opening the cache marks it as the library's. Otherwise a test that has no manager could put files there, and
	// the next manager would take the directory for someone else's.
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
	if err != nil {
		t.Fatal(err)
	}
	dir, err = hostfs.Resolve(dir)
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

// Leftovers lists the entries that sandboxes still have in a state directory.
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
