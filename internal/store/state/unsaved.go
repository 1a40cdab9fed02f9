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

// Unsaved returns a view of d whose leases are the remains of sandboxes that could not be saved.
func (d *Dir) Unsaved() *Dir { return &Dir{Path: d.Path, Cache: d.Cache, isUnsaved: true} }

// DirOf returns the directory of the lease id.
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

// MoveToUnsaved ends the lease l, and keeps its directory and its hold on the cache under [Dir.Unsaved].
// It returns the new directory. If it fails, l is unchanged.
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
		return "", fmt.Errorf("keep the sandbox's image in the cache: %w", err)
	}
	if err := cache.Sync(d.Cache, moved.lock.Path()); err != nil {
		return "", err
	}
	if err := hostfs.SyncDir(d.Path); err != nil {
		return "", err
	}
	if err := os.Rename(l.dir, moved.dir); err != nil {
		return "", err
	}
	// The old lock and hold stay unless the move is durable. If a power cut undoes the move, the next Open then
	// recovers the lease again.
	if hostfs.SyncDir(unsaved.leases()) == nil {
		cache.Drop(l.Dirs)
		hostfs.RemoveLock(l.lock)
	}
	l.Abandon()
	return moved.dir, nil
}
