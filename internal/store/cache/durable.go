package cache

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// Sync makes the hold of a witness outlast a power cut, and the names of the entries that it holds.
func Sync(cacheDir, witness string) error {
	hold := holdOf(cacheDir, witness)
	_, entries, err := read(hold)
	if len(entries) == 0 {
		return err
	}
	file, err := os.OpenFile(hold, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	if err := errors.Join(file.Sync(), file.Close()); err != nil {
		return err
	}
	dirs := map[string]bool{filepath.Dir(hold): true}
	for _, entry := range entries {
		dirs[filepath.Dir(entry)] = true
	}
	for dir := range dirs {
		// An entry is held before it is made, and need not have been.
		if err := hostfs.SyncDir(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
