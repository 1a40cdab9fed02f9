package state

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// Unsaved returns the directory whose leases are the remains of sandboxes that could not be saved.
func (d *Dir) Unsaved() *Dir { return &Dir{Path: d.Path, Cache: d.Cache, isUnsaved: true} }

// DirOf is the directory of the lease with an id.
func (d *Dir) DirOf(id string) string { return filepath.Join(d.leases(), id) }

// HasFilesOf reports whether a state directory may have the files of a sandbox, running, dead or unsaved.
func HasFilesOf(stateDir, id string) bool {
	for _, dir := range []string{runningDir, unsavedDir} { // in the order in which a lease moves
		if _, err := os.Lstat(filepath.Join(stateDir, dir, id)); !errors.Is(err, fs.ErrNotExist) {
			return true
		}
	}
	return false
}

// MoveToUnsaved ends a lease, and keeps its directory and its hold on the cache under [Dir.Unsaved].
// It returns the new directory. If it fails, the lease is as it was.
func (d *Dir) MoveToUnsaved(ctx context.Context, l *Lease) (string, error) {
	unsaved := d.Unsaved()
	if err := os.MkdirAll(unsaved.leases(), 0o700); err != nil {
		return "", err
	}
	moved, err := unsaved.Await(ctx, l.ID)
	if err != nil {
		return "", err
	}
	defer moved.Abandon()
	// The new lock is the hold's witness, since it exists both before and after the move.
	if err := cache.Share(ctx, l.Dirs, moved.lock.Path()); err != nil {
		return "", fmt.Errorf("keep its image in the cache: %w", err)
	}
	if err := errors.Join(cache.Sync(d.Cache, moved.lock.Path()), hostfs.SyncDir(d.Path)); err != nil {
		return "", err
	}
	if err := os.Rename(l.dir, moved.dir); err != nil {
		return "", err
	}
	// If a power cut undoes the move, the next Open recovers the lease again.
	if hostfs.SyncDir(unsaved.leases()) == nil {
		cache.Drop(l.Dirs)
		hostfs.RemoveLock(l.lock)
	}
	l.Abandon()
	return moved.dir, nil
}
