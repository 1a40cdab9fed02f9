package hostfs

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"

	"github.com/gofrs/flock"
)

// DraftMark is in the name of a file that is not yet whole.
const DraftMark = ".draft-"

// WriteFile replaces a private file in one step.
func WriteFile(path string, data []byte) error {
	return replace(path, data, func(*os.File) error { return nil })
}

// WriteDurably is like WriteFile, and outlasts a power cut.
func WriteDurably(path string, data []byte) error {
	if err := replace(path, data, (*os.File).Sync); err != nil {
		return err
	}
	return SyncDir(filepath.Dir(path))
}

func replace(path string, data []byte, finish func(*os.File) error) error {
	draft, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+DraftMark)
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	if _, err = draft.Write(data); err == nil {
		err = finish(draft)
	}
	if err := errors.Join(err, draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

// SyncDir makes a directory's names durable.
func SyncDir(path string) error {
	if runtime.GOOS == "windows" {
		return nil // it has no way to ask
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// TryLock locks a file that its holder may remove. It returns nil if the file
// has another holder, or has just been removed.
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

// RemoveLock ends a lock and removes its file, which is harmless if it stays.
func RemoveLock(lock *flock.Flock) {
	removed := os.Remove(lock.Path()) == nil
	lock.Close()
	if !removed {
		os.Remove(lock.Path()) // Windows cannot remove an open file
	}
}
