package agent

import (
	"bytes"
	"context"
	"crypto/sha256"
	"debug/elf"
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

	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	program = "sandbox-agent"
	module  = "github.com/sandbox/sandbox"
	command = module + "/cmd/" + program
	remedy  = "run `CGO_ENABLED=0 go install " + command + "`, and ship the result beside your program or on PATH"
)

// Locate returns the path of the agent's binary. It takes the first of: path,
// if that is not empty; a file named sandbox-agent beside the running program,
// or on PATH; and one that it builds into cacheDir with the Go toolchain, from
// the version of this module that the running program uses.
func Locate(ctx context.Context, path, cacheDir string) (string, error) {
	if path == "" {
		path = installed()
	}
	if path == "" {
		var err error
		if path, err = build(ctx, cacheDir); err != nil {
			if ctx.Err() != nil {
				return "", ctx.Err()
			}
			return "", &provider.Obstacle{Reason: fmt.Sprintf("%s is not installed, and building it failed: %v", program, err), Remedy: remedy}
		}
	}
	if err := checkStatic(path); err != nil {
		return "", &provider.Obstacle{Reason: fmt.Sprintf("cannot use %s as the agent: %v", path, err), Remedy: remedy}
	}
	return hostfs.Resolve(path)
}

func installed() string {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), program)); err == nil {
			return path
		}
	}
	if path, err := exec.LookPath(program); err == nil {
		return path
	}
	return ""
}

func checkStatic(path string) error {
	binary, err := elf.Open(path)
	if err != nil {
		return err
	}
	defer binary.Close()
	for _, segment := range binary.Progs {
		if segment.Type == elf.PT_INTERP {
			return errors.New("it is dynamically linked")
		}
	}
	return nil
}

// A source is something that the go command can build the agent from.
type source struct {
	// identity changes whenever the agent might.
	identity string
	dir      string
	target   string
}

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
	return source{}, errors.New("its source is not on this machine")
})

func fingerprint(root string) (string, error) {
	hash := sha256.New()
	for _, dir := range []string{"cmd/" + program, "internal", "provider"} {
		err := fs.WalkDir(os.DirFS(root), dir, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
				return err
			}
			text, err := os.ReadFile(filepath.Join(root, name))
			fmt.Fprintf(hash, "%s %d\n%s", name, len(text), text)
			return err
		})
		if err != nil {
			return "", err
		}
	}
	if sums, err := os.ReadFile(filepath.Join(root, "go.sum")); err == nil { // absent from a vendored copy
		hash.Write(sums)
	}
	return fmt.Sprintf("%.12x", hash.Sum(nil)), nil
}

func build(ctx context.Context, cacheDir string) (string, error) {
	src, err := findSource()
	if err != nil {
		return "", err
	}
	path := filepath.Join(cacheDir, "agents", src.identity+"-"+runtime.GOARCH)
	return path, once(cacheDir, path, func(staging string) error { return src.install(ctx, staging) })
}

func (src source) install(ctx context.Context, staging string) error {
	cmd := exec.CommandContext(ctx, "go", "install", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", src.target)
	cmd.Dir = src.dir
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH="+runtime.GOARCH, "GOWORK=off", "GOBIN="+staging)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}

// Pin returns a copy of the agent that no upgrade will replace while guests are running it.
func Pin(path, cacheDir string) (string, error) {
	if hostfs.Contains(cacheDir, path) {
		return path, nil
	}
	digest, err := needs.Digest(path)
	if err != nil {
		return "", err
	}
	pinned := filepath.Join(cacheDir, "agents", digest)
	return pinned, once(cacheDir, pinned, func(staging string) error {
		binary, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		return hostfs.WriteDurably(filepath.Join(staging, program), binary)
	})
}

// once makes the file at path, unless it is there, of the program that write puts in a directory.
// No trim deletes it while this process lives.
func once(cacheDir, path string, write func(staging string) error) error {
	if err := cache.Use(cacheDir, path); err != nil {
		return err
	}
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return draft.In(cacheDir, func(staging string) error {
		if err := write(staging); err != nil {
			return err
		}
		return publish(staging, path)
	})
}

func publish(staging, path string) error {
	// Guests run it under ids of their own, whatever the umask was.
	if err := os.Chmod(filepath.Join(staging, program), 0o755); err != nil {
		return err
	}
	// Another process may have built it meanwhile, and have sandboxes that use that very file.
	if err := os.Link(filepath.Join(staging, program), path); err == nil || errors.Is(err, fs.ErrExist) {
		return nil
	}
	return os.Rename(filepath.Join(staging, program), path) // the filesystem has no links
}
