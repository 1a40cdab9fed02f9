// Package sandboxtest gives a test a real sandbox. A build tag picks the engine,
// so one test runs on each:
//
//	go test ./...                            wasm
//	go test -tags sandbox_runc ./...         runc
//	go test -tags sandbox_gvisor ./...       gVisor
//	go test -tags sandbox_firecracker ./...  Firecracker
//
// If that engine cannot run, the test fails. No other engine is tried. With
// SANDBOX_VIA, an engine that runs Linux is that of another machine: see package remote.
package sandboxtest

import (
	"cmp"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/remote"
)

// sharedProvider serves all tests, so that what the provider compiles is kept between them.
var sharedProvider = sync.OnceValue(func() provider.Provider {
	local := newProvider()
	for _, far := range remote.FromEnvironment() {
		if far.Name() == local.Name() {
			return far
		}
	}
	return local
})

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
	arch := guestArch(t)
	for _, pkg := range packages {
		name := pkg
		if base := path.Base(pkg); base == "." || base == ".." {
			dir, _ := filepath.Abs(pkg) // if Abs fails, so does the build
			name = filepath.ToSlash(dir)
		}
		program := filepath.Join(bin, gobuild.FileName(name, wasi))
		if err := gobuild.BuildFor(t.Context(), pkg, program, wasi, arch); err != nil {
			t.Fatalf("sandboxtest: %v", err)
		}
	}
	return image
}

// guestArch returns the GOARCH of the machine that the tagged engine runs on.
func guestArch(t testing.TB) string {
	t.Helper()
	if _, isFar := Provider().(provider.Relayed); !isFar {
		return runtime.GOARCH
	}
	statuses, err := Manager(t).Providers(t.Context())
	if err != nil {
		t.Fatalf("sandboxtest: %v", err)
	}
	return cmp.Or(statuses[0].Capabilities.Arch, runtime.GOARCH)
}
