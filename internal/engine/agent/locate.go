package agent

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	program = "sandbox-agent"
	module  = "github.com/sandbox/sandbox"
	command = module + "/cmd/" + program
	remedy  = "run `CGO_ENABLED=0 go install " + command +
		"`, and ship the result beside your program or on PATH"
)

// Locate returns the path of the agent's binary. It takes the first of: path,
// if that is not empty; a file named sandbox-agent beside the running program,
// or on PATH; and one that it builds into cacheDir with the Go toolchain, from
// the version of this module that the running program uses.
func Locate(ctx context.Context, path, cacheDir string) (string, error) {
	if path == "" {
		path = findInstalled()
	}
	if path == "" {
		var err error
		if path, err = build(ctx, cacheDir); err != nil {
			if ctx.Err() != nil {
				return "", ctx.Err()
			}
			reason := fmt.Sprintf("%s is not installed, and building it failed: %v", program, err)
			return "", &provider.Obstacle{Reason: reason, Remedy: remedy}
		}
	}
	if err := checkStatic(path); err != nil {
		return "", &provider.Obstacle{Reason: fmt.Sprintf("cannot use %s as the agent: %v", path, err), Remedy: remedy}
	}
	return hostfs.Resolve(path)
}

// findInstalled returns the agent beside the running program or on PATH, or "" if there is none.
func findInstalled() string {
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

// checkStatic refuses a binary that needs a dynamic loader, which an image may not have.
func checkStatic(path string) error {
	binary, err := elf.Open(path)
	if err != nil {
		return err
	}
	defer binary.Close()
	for _, segment := range binary.Progs {
		if segment.Type == elf.PT_INTERP {
			return errors.New("the program is dynamically linked")
		}
	}
	return nil
}

// Pin returns a copy of the agent that no upgrade will replace while guests are running it.
func Pin(path, cacheDir string) (string, error) {
	if hostfs.Contains(cacheDir, path) {
		return path, nil
	}
	digest, err := rememberedDigest(path, cacheDir)
	if err != nil {
		return "", err
	}
	pinned := filepath.Join(cacheDir, "agents", digest)
	return pinned, ensureCached(cacheDir, pinned, func(staging string) error {
		binary, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		return hostfs.WriteDurably(filepath.Join(staging, program), binary)
	})
}

// A stampedDigest is the digest that a file had while it had the stamp.
type stampedDigest struct {
	Stamp  hostfs.Stamp
	Digest string
}

// rememberedDigest is [needs.Digest], but reads the file only if it has changed since some process did. Otherwise each
// run of a short-lived program would hash the whole agent.
func rememberedDigest(path, cacheDir string) (string, error) {
	began := time.Now()
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	stamp, slot := hostfs.StampOf(info), cache.ProbeSlotFor[stampedDigest](cacheDir, "agent", nil, path)
	if known, ok := slot.Load(); ok && known.Stamp == stamp {
		return known.Digest, nil
	}
	digest, err := needs.Digest(path)
	if err == nil && stamp.SettledBy(began) {
		_ = slot.Store(stampedDigest{stamp, digest}) // a failure only costs time
	}
	return digest, err
}

// ensureCached puts an agent at path in the cache, unless one is there. write must create the agent, under its usual
// name, in the directory staging. No trim of the cache deletes the file while this process lives.
func ensureCached(cacheDir, path string, write func(staging string) error) error {
	if err := cache.Use(cacheDir, path); err != nil {
		return err
	}
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return cache.InDraft(cacheDir, func(staging string) error {
		if err := write(staging); err != nil {
			return err
		}
		return publish(staging, path)
	})
}

// publish moves the agent from staging to path. It leaves alone a file that has appeared at path meanwhile.
func publish(staging, path string) error {
	// Guests run the agent under ids of their own, whatever the umask was.
	if err := os.Chmod(filepath.Join(staging, program), 0o755); err != nil {
		return err
	}
	// Another process may have built the agent meanwhile, and may have sandboxes that use that very file.
	if err := os.Link(filepath.Join(staging, program), path); err == nil || errors.Is(err, fs.ErrExist) {
		return nil
	}
	return os.Rename(filepath.Join(staging, program), path) // the filesystem has no links
}
