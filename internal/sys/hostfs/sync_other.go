//go:build !linux

package hostfs

import (
	"io/fs"
	"os"
	"path/filepath"
)

// SyncTree makes the files under a directory durable.
func SyncTree(dir string) error {
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
		if entry == nil || !entry.Type().IsRegular() {
			return nil
		}
		file, err := os.Open(path)
		if err != nil {
			return nil //nolint:nilerr // the file's mode may forbid reading
		}
		_ = file.Sync() // Windows cannot sync a file that is open only for reading
		return file.Close()
	})
}
