// Package draft gives work on the cache a place that is cleared up even if the
// process dies. A finished result is renamed out of it.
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
	drafts   = "drafts"
	lockFile = ".lock"
	// A younger directory may not have been locked yet.
	minAge = time.Minute
)

// In calls work with a new directory on the cache's filesystem, and removes it.
func In(cacheDir string, work func(dir string) error) error {
	if err := os.MkdirAll(filepath.Join(cacheDir, drafts), 0o700); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(filepath.Join(cacheDir, drafts), "")
	if err != nil {
		return err
	}
	lock := flock.New(filepath.Join(dir, lockFile))
	if err = lock.Lock(); err == nil {
		err = work(dir)
	}
	lock.Close()
	if removeErr := hostfs.RemoveAll(dir); err == nil {
		return removeErr
	}
	return err
}

// Sweep removes the drafts whose owners have gone.
func Sweep(cacheDir string) error {
	entries, _ := os.ReadDir(filepath.Join(cacheDir, drafts)) // there may have been none yet
	var errs []error
	for _, entry := range entries {
		if info, err := entry.Info(); err != nil || time.Since(info.ModTime()) < minAge {
			continue
		}
		dir := filepath.Join(cacheDir, drafts, entry.Name())
		lock := flock.New(filepath.Join(dir, lockFile))
		if abandoned, _ := lock.TryLock(); abandoned {
			lock.Close()
			errs = append(errs, hostfs.RemoveAll(dir))
		}
	}
	return errors.Join(errs...)
}
