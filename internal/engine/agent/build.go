package agent

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
)

// A source is something that the go command can build the agent from.
type source struct {
	// identity changes whenever the agent might.
	identity string
	// dir is where to run the go command, and target is the package to give it.
	dir    string
	target string
}

// findSource prefers the directory that this package was compiled from. Failing that, it names the released version
// of this module that the running program uses.
var findSource = sync.OnceValues(func() (source, error) {
	if _, file, _, ok := runtime.Caller(0); ok && filepath.IsAbs(file) {
		root := filepath.Join(filepath.Dir(file), "..", "..", "..")
		if identity, err := fingerprint(root); err == nil {
			return source{identity: identity, dir: root, target: "./cmd/" + program}, nil
		}
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, m := range append(info.Deps, &info.Main) {
			if m.Path == module && m.Replace == nil && m.Sum != "" {
				return source{identity: m.Version, target: command + "@" + m.Version}, nil
			}
		}
	}
	return source{}, errors.New("the agent's source is not on this machine")
})

// fingerprint hashes the files of the module at root that the agent can depend on.
func fingerprint(root string) (string, error) {
	hash := sha256.New()
	addFile := func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		text, err := os.ReadFile(filepath.Join(root, name))
		if err != nil {
			return err
		}
		fmt.Fprintf(hash, "%s %d\n%s", name, len(text), text)
		return nil
	}
	for _, dir := range []string{"cmd/" + program, "internal", "provider"} {
		if err := fs.WalkDir(os.DirFS(root), dir, addFile); err != nil {
			return "", err
		}
	}
	if sums, err := os.ReadFile(filepath.Join(root, "go.sum")); err == nil { // a vendored copy has none
		hash.Write(sums)
	}
	return fmt.Sprintf("%.12x", hash.Sum(nil)), nil
}

// build returns the path of an agent in the cache, and compiles that agent first if need be.
func build(ctx context.Context, cacheDir string) (string, error) {
	src, err := findSource()
	if err != nil {
		return "", err
	}
	path := filepath.Join(cacheDir, "agents", src.identity+"-"+runtime.GOARCH)
	return path, ensureCached(cacheDir, path, func(staging string) error { return src.install(ctx, staging) })
}

// install compiles a static agent for Linux into the directory staging.
func (src source) install(ctx context.Context, staging string) error {
	cmd := exec.CommandContext(ctx, "go", "install", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", src.target)
	cmd.Dir = src.dir
	cmd.Env = append(os.Environ(),
		"CGO_ENABLED=0", "GOOS=linux", "GOARCH="+runtime.GOARCH, "GOWORK=off", "GOBIN="+staging)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}
