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

// usesDir has a lock for each agent and kernel. Its time is the entry's last use, since a probe's
// verdict depends on the time of the entry itself.
const usesDir = "uses"

// inUse has this process's locks, by path. They end with the process.
var inUse = struct {
	sync.Mutex
	locks map[string]*flock.Flock
}{locks: map[string]*flock.Flock{}}

func useLockOf(cacheDir, entry string) string {
	name := filepath.Base(filepath.Dir(entry)) + "-" + filepath.Base(entry)
	return filepath.Join(cacheDir, usesDir, name)
}

// Use keeps an agent or a kernel for as long as this process lives, since an engine remembers its
// path from the probe on. Like [Hold], it comes before the look at whether the entry exists.
func Use(cacheDir, entry string) error {
	if err := os.MkdirAll(filepath.Join(cacheDir, usesDir), 0o700); err != nil {
		return err
	}
	// A trim has the cache's lock only for some renames.
	return locked(context.Background(), cacheDir, (*flock.Flock).TryRLockContext, func() error {
		inUse.Lock()
		defer inUse.Unlock()
		dropDeletedLocks()
		path := useLockOf(cacheDir, entry)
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

// dropDeletedLocks closes the locks of caches that have been deleted. It needs inUse's mutex.
func dropDeletedLocks() {
	for path, lock := range inUse.locks {
		held, heldErr := lock.Stat()
		current, err := os.Stat(path)
		if heldErr != nil || err != nil || !os.SameFile(held, current) {
			lock.Close()
			delete(inUse.locks, path)
		}
	}
}

// used returns the locks that live processes have, and removes those of entries that have gone. It
// needs the cache's lock to itself.
func used(cacheDir string) map[string]bool {
	all := map[string]bool{}
	files, _ := os.ReadDir(filepath.Join(cacheDir, usesDir)) // there may be none yet
	for _, file := range files {
		lock := flock.New(filepath.Join(cacheDir, usesDir, file.Name()))
		isFree, _ := lock.TryLock() // one that cannot be tried counts as taken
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
