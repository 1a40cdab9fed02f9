// Package sandboxtest gives a test a real sandbox. A build tag picks the engine,
// so one test runs on each:
//
//	go test ./...                            wasm
//	go test -tags sandbox_runc ./...         runc
//	go test -tags sandbox_gvisor ./...       gVisor
//	go test -tags sandbox_firecracker ./...  Firecracker
//
// If that engine cannot run, the test fails. No other engine is tried.
package sandboxtest

import (
	"os"
	"path"
	"path/filepath"
	"sync"
	"testing"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

// sharedProvider serves all tests, so that what the provider compiles is kept between them.
var sharedProvider = sync.OnceValue(newProvider)

// Provider returns the engine that the build tag picked.
func Provider() provider.Provider { return sharedProvider() }

// New returns a sandbox that is closed when the test ends. A zero
// spec.Isolation accepts the tagged engine's boundary.
func New(t testing.TB, spec sandbox.Spec) sandbox.Sandbox {
	t.Helper()
	if spec.Isolation == 0 {
		spec.Isolation = Provider().Isolation()
	}
	sb, err := Manager(t).Create(t.Context(), spec)
	if err != nil {
		t.Fatalf("sandboxtest: %v", err)
	}
	return sb
}

// Manager returns a manager of the tagged engine, for code that creates its own sandboxes. The state directory is
// removed when the test ends. The cache is kept in the user's cache directory.
func Manager(t testing.TB) *sandbox.Manager {
	t.Helper()
	m, err := sandbox.Open(t.Context(), sandbox.Config{
		Providers: []provider.Provider{Provider()}, StateDir: testenv.TempDir(t), CacheDir: testenv.CacheDir(t),
	})
	if err != nil {
		t.Fatalf("sandboxtest: %v", err)
	}
	t.Cleanup(func() {
		if err := m.Close(); err != nil {
			t.Errorf("sandboxtest: %v", err)
		}
	})
	return m
}

// Build compiles Go main packages, such as "./testdata/hello", for the tagged
// engine. It returns an image in which each is a command, here "hello".
func Build(t testing.TB, packages ...string) string {
	t.Helper()
	root := t.TempDir()
	wasi := Provider().Isolation() == sandbox.Wasm
	image := "dir:" + root
	bin := filepath.Join(root, "bin")
	if wasi {
		image = "wasm:" + bin
	}
	if err := os.Mkdir(bin, 0o755); err != nil {
		t.Fatalf("sandboxtest: %v", err)
	}
	for _, pkg := range packages {
		name := pkg
		if base := path.Base(pkg); base == "." || base == ".." {
			dir, _ := filepath.Abs(pkg) // if Abs fails, so does the build
			name = filepath.ToSlash(dir)
		}
		program := filepath.Join(bin, gobuild.FileName(name, wasi))
		if err := gobuild.Build(t.Context(), pkg, program, wasi); err != nil {
			t.Fatalf("sandboxtest: %v", err)
		}
	}
	return image
}
