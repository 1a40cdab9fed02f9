// Package draft provides temporary directories, called drafts, inside a cache or a store. A caller builds its result
// in a draft and renames the result into place. If the process dies first, [Sweep] removes the draft.
package draft

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	draftsDir = "drafts"
	lockFile  = ".lock"
	// minAge is the age below which Sweep leaves a draft, whose owner may not have locked it yet.
	minAge = time.Minute
)

// In calls work with a new directory on the filesystem of cacheDir, and then removes that directory.
func In(cacheDir string, work func(dir string) error) error {
	if err := os.MkdirAll(filepath.Join(cacheDir, draftsDir), 0o700); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(filepath.Join(cacheDir, draftsDir), "")
	if err != nil {
		return err
	}
	err = withLock(dir, work)
	removeErr := hostfs.RemoveAll(dir)
	if err != nil {
		return err
	}
	return removeErr
}

// withLock calls work while it holds the lock that tells Sweep that the draft dir has a live owner.
func withLock(dir string, work func(dir string) error) error {
	lock := flock.New(filepath.Join(dir, lockFile))
	defer lock.Close()
	if err := lock.Lock(); err != nil {
		return err
	}
	return work(dir)
}

// Sweep removes the drafts whose owners have died.
func Sweep(cacheDir string) error {
	entries, _ := os.ReadDir(filepath.Join(cacheDir, draftsDir)) // there may have been no draft yet
	var errs []error
	for _, entry := range entries {
		if info, err := entry.Info(); err != nil || time.Since(info.ModTime()) < minAge {
			continue
		}
		dir := filepath.Join(cacheDir, draftsDir, entry.Name())
		lock := flock.New(filepath.Join(dir, lockFile))
		if abandoned, _ := lock.TryLock(); abandoned {
			lock.Close()
			errs = append(errs, hostfs.RemoveAll(dir))
		}
	}
	return errors.Join(errs...)
}
