// Package gobuild compiles Go programs for guests, in tests.
package gobuild

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
)

// Prebuilt names an environment variable that may hold a directory of compiled programs, for tests that run where
// the Go toolchain is slow or missing.
const Prebuilt = "SANDBOX_TEST_PREBUILT"

// FileName is what a package's program is called in the [Prebuilt] directory.
func FileName(pkg string, wasi bool) string {
	if wasi {
		return path.Base(pkg) + ".wasm"
	}
	return path.Base(pkg)
}

// Build compiles pkg into a static program at the path out: for WASI if wasi is set, and otherwise for Linux. It
// copies the program from the [Prebuilt] directory instead, if the program is there.
func Build(ctx context.Context, pkg, out string, wasi bool) error {
	return BuildFor(ctx, pkg, out, wasi, runtime.GOARCH)
}

// BuildFor is like Build, for a Linux whose GOARCH is arch.
func BuildFor(ctx context.Context, pkg, out string, wasi bool, arch string) error {
	if dir := os.Getenv(Prebuilt); dir != "" {
		if program, err := os.ReadFile(filepath.Join(dir, FileName(pkg, wasi))); err == nil {
			return os.WriteFile(out, program, 0o755)
		}
	}
	cmd := exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", out, pkg)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH="+arch)
	if wasi {
		cmd.Env = append(cmd.Env, "GOOS=wasip1", "GOARCH=wasm")
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build %s: %w\n%s", pkg, err, output)
	}
	return os.Chmod(out, 0o755)
}
