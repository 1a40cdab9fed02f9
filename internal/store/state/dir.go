// Package state keeps the directory in which managers record what they own.
// docs/state.md gives its layout.
package state

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	formatFile = "format"
	format     = "sandbox state 1"
)

// A Dir is an open state directory. Several processes may share one.
type Dir struct {
	// Path and Cache are resolved.
	Path, Cache string
	// isUnsaved says that the leases are those of [Dir.Unsaved].
	isUnsaved bool
}

// Default returns the directory to use when none is configured.
func Default() (string, error) {
	if dir := os.Getenv("SANDBOX_STATE_DIR"); dir != "" {
		return dir, nil
	}
	if dir := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "sandbox"), nil
	}
	if dir := os.Getenv("LocalAppData"); runtime.GOOS == "windows" && dir != "" {
		return filepath.Join(dir, "sandbox"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", fmt.Errorf("no place for state: %w; set SANDBOX_STATE_DIR", err)
	}
	return filepath.Join(home, ".local", "state", "sandbox"), nil
}

// Open prepares path, and cache, which lies inside path if it is empty.
func Open(path, cache string) (*Dir, error) {
	path, err := Claim(path, format)
	if err != nil {
		return nil, fmt.Errorf("state directory: %w", err)
	}
	if cache == "" {
		cache = filepath.Join(path, "cache")
	}
	if cache, err = Claim(cache, format); err != nil {
		return nil, fmt.Errorf("cache directory: %w", err)
	}
	d := &Dir{Path: path, Cache: cache}
	return d, os.MkdirAll(d.leases(), 0o700)
}

// Claim makes dir private and marks it as ours, unless it holds something else.
func Claim(dir, format string) (string, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	dir, err := hostfs.Resolve(dir)
	if err != nil {
		return "", err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "", err
	}
	err = checkFormat(dir, format)
	isNew := errors.Is(err, fs.ErrNotExist)
	switch {
	case isNew && slices.ContainsFunc(entries, isForeign):
		return "", fmt.Errorf("%s already holds other files; choose an empty or new directory", dir)
	case isNew:
	case err != nil:
		return "", err
	}
	if err := makePrivate(dir); err != nil {
		return "", err
	}
	if isNew {
		return dir, hostfs.WriteDurably(filepath.Join(dir, formatFile), []byte(format+"\n"))
	}
	return dir, nil
}

// Check fails if a later release has changed the format since Open.
func (d *Dir) Check() error { return cmp.Or(checkFormat(d.Path, format), checkFormat(d.Cache, format)) }

func checkFormat(dir, format string) error {
	marked, err := os.ReadFile(filepath.Join(dir, formatFile))
	if found := strings.TrimSpace(string(marked)); err == nil && found != format {
		return fmt.Errorf("%w: %s has format %.40q, and this release reads %q; upgrade, or choose another directory", errors.ErrUnsupported, dir, found, format)
	}
	return err
}

func isForeign(entry fs.DirEntry) bool {
	return entry.Name() != "lost+found" && !strings.HasPrefix(entry.Name(), formatFile+".draft-")
}
