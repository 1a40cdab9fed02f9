package cache

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

// usesDir has a use lock for each agent and kernel. The lock file's time is the entry's last use. The entry's own
// time must not change, since the cached result of a probe depends on it.
const usesDir = "uses"

// inUse has this process's use locks, by path, which last until the process ends. The mutex guards locks.
var inUse = struct {
	sync.Mutex
	locks map[string]*flock.Flock
}{locks: map[string]*flock.Flock{}}

// useLockPath returns the path of the use lock of entry.
func useLockPath(cacheDir, entry string) string {
	name := filepath.Base(filepath.Dir(entry)) + "-" + filepath.Base(entry)
	return filepath.Join(cacheDir, usesDir, name)
}

// Use protects an agent or a kernel for as long as this process lives, since an engine remembers the entry's path
// once it has probed the host. As with [Hold], call Use before checking whether the entry exists.
func Use(cacheDir, entry string) error {
	if err := os.MkdirAll(filepath.Join(cacheDir, usesDir), 0o700); err != nil {
		return err
	}
	// The wait needs no context, since a trim holds the cache's lock only for some renames.
	return withLock(context.Background(), cacheDir, sharedLock, func() error {
		inUse.Lock()
		defer inUse.Unlock()
		dropDeletedLocksLocked()
		path := useLockPath(cacheDir, entry)
		if inUse.locks[path] == nil {
			lock := flock.New(path)
			if err := lock.RLock(); err != nil {
				return err
			}
			inUse.locks[path] = lock
		}
		return os.Chtimes(path, time.Time{}, time.Now())
	})
}

// dropDeletedLocksLocked closes the use locks of caches that have been deleted. The caller holds inUse's mutex.
func dropDeletedLocksLocked() {
	for path, lock := range inUse.locks {
		held, heldErr := lock.Stat()
		current, err := os.Stat(path)
		if heldErr != nil || err != nil || !os.SameFile(held, current) {
			lock.Close()
			delete(inUse.locks, path)
		}
	}
}

// takenUseLocksLocked returns the paths of the use locks that live processes hold, and removes the free locks of
// entries that are gone. The caller holds the cache's lock exclusively.
func takenUseLocksLocked(cacheDir string) map[string]bool {
	all := map[string]bool{}
	files, _ := os.ReadDir(filepath.Join(cacheDir, usesDir)) // there may be none yet
	for _, file := range files {
		lock := flock.New(filepath.Join(cacheDir, usesDir, file.Name()))
		isFree, _ := lock.TryLock() // a lock that cannot be tried counts as taken
		lock.Close()
		if !isFree {
			all[lock.Path()] = true
			continue
		}
		kind, name, _ := strings.Cut(file.Name(), "-")
		if _, err := os.Lstat(filepath.Join(cacheDir, kind, name)); os.IsNotExist(err) {
			os.Remove(lock.Path())
		}
	}
	return all
}
