package cache

import (
	"errors"
	"io/fs"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// Sync makes the hold file of witness survive a power cut, and with it the names of the held entries.
func Sync(cacheDir, witness string) error {
	hold := holdPath(cacheDir, witness)
	_, entries, err := readHold(hold)
	if len(entries) == 0 {
		return err
	}
	if err := hostfs.SyncFile(hold); err != nil {
		return err
	}
	dirs := map[string]bool{filepath.Dir(hold): true}
	for _, entry := range entries {
		dirs[filepath.Dir(entry)] = true
	}
	for dir := range dirs {
		// An entry is held before it is made, so its directory may not exist.
		if err := hostfs.SyncDir(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
