// Package state keeps the state directory, in which managers record the sandboxes that they own.
// docs/state.md gives its layout.
//
// Each sandbox has a directory there, and a lease is the ownership of that directory by one process. A lease whose
// owner has died is abandoned, and any other process may take it over. A note is a file of JSON in a lease's directory.
package state

import (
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
	// Path and Cache are the state and cache directories, as absolute paths without symbolic links.
	Path, Cache string
	// isUnsaved says that this Dir came from [Dir.Unsaved].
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

// Open claims the state directory path and the cache directory. If cache is empty, the cache lies inside path.
func Open(path, cache string) (*Dir, error) {
	path, err := InitDir(path, format)
	if err != nil {
		return nil, fmt.Errorf("state directory: %w", err)
	}
	if cache == "" {
		cache = filepath.Join(path, "cache")
	}
	if cache, err = InitDir(cache, format); err != nil {
		return nil, fmt.Errorf("cache directory: %w", err)
	}
	d := &Dir{Path: path, Cache: cache}
	return d, os.MkdirAll(d.leases(), 0o700)
}

// InitDir makes dir if need be, makes it private, marks it with format, and returns its resolved path. It refuses a
// directory that has another format, or that has files and no format.
func InitDir(dir, format string) (string, error) {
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

// Check fails if a later release has changed the format of either directory since Open.
func (d *Dir) Check() error {
	if err := checkFormat(d.Path, format); err != nil {
		return err
	}
	return checkFormat(d.Cache, format)
}

// checkFormat fails unless dir is marked with format. For a directory without a mark, the error matches
// [fs.ErrNotExist].
func checkFormat(dir, format string) error {
	marked, err := os.ReadFile(filepath.Join(dir, formatFile))
	if err != nil {
		return err
	}
	if found := strings.TrimSpace(string(marked)); found != format {
		return fmt.Errorf("%w: %s has format %.40q, and this release reads %q; upgrade, or choose another directory",
			errors.ErrUnsupported, dir, found, format)
	}
	return nil
}

// isForeign reports whether entry shows that a directory without a format is in use for something else.
func isForeign(entry fs.DirEntry) bool {
	return entry.Name() != "lost+found" && !strings.HasPrefix(entry.Name(), formatFile+".draft-")
}
