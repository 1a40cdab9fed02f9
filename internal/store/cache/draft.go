package cache

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A draft is a temporary directory inside a cache or a store. A caller builds its result in a draft and renames the
// result into place. If the process dies first, [SweepDrafts] removes the draft.

const (
	draftsDir = "drafts"
	draftLock = ".lock"
	// minDraftAge is the age below which SweepDrafts leaves a draft, whose owner may not have locked it yet.
	minDraftAge = time.Minute
)

// InDraft calls work with a new directory on the filesystem of cacheDir, and then removes that directory.
func InDraft(cacheDir string, work func(dir string) error) error {
	if err := os.MkdirAll(filepath.Join(cacheDir, draftsDir), 0o700); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(filepath.Join(cacheDir, draftsDir), "")
	if err != nil {
		return err
	}
	err = withDraftLock(dir, work)
	removeErr := hostfs.RemoveAll(dir)
	if err != nil {
		return err
	}
	return removeErr
}

// withDraftLock calls work while it holds the lock that tells SweepDrafts that the draft dir has a live owner.
func withDraftLock(dir string, work func(dir string) error) error {
	lock := flock.New(filepath.Join(dir, draftLock))
	defer lock.Close()
	if err := lock.Lock(); err != nil {
		return err
	}
	return work(dir)
}

// SweepDrafts removes the drafts whose owners have died.
func SweepDrafts(cacheDir string) error {
	entries, _ := os.ReadDir(filepath.Join(cacheDir, draftsDir)) // there may have been no draft yet
	var errs []error
	for _, entry := range entries {
		if info, err := entry.Info(); err != nil || time.Since(info.ModTime()) < minDraftAge {
			continue
		}
		dir := filepath.Join(cacheDir, draftsDir, entry.Name())
		lock := flock.New(filepath.Join(dir, draftLock))
		if abandoned, _ := lock.TryLock(); abandoned {
			lock.Close()
			errs = append(errs, hostfs.RemoveAll(dir))
		}
	}
	return errors.Join(errs...)
}
