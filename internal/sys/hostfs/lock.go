package hostfs

import (
	"errors"
	"os"

	"github.com/gofrs/flock"
)

// TryLock takes the lock file at path, which its holder may delete with [RemoveLock]. TryLock returns nil if the file
// has another holder, or has just been deleted.
func TryLock(path string) (*flock.Flock, error) {
	lock := flock.New(path)
	if locked, err := lock.TryLock(); !locked {
		return nil, err
	}
	held, err := lock.Stat()
	if err != nil {
		return nil, errors.Join(err, lock.Unlock())
	}
	if current, err := os.Stat(path); err != nil || !os.SameFile(held, current) {
		return nil, lock.Unlock()
	}
	return lock, nil
}

// RemoveLock releases lock and deletes its file. It reports no failure, since a file that stays is harmless.
func RemoveLock(lock *flock.Flock) {
	removed := os.Remove(lock.Path()) == nil
	lock.Close()
	if !removed {
		os.Remove(lock.Path()) // Windows cannot remove an open file
	}
}
