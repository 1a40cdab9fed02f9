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
		if file, err := os.Open(path); err == nil { // its mode may forbid that
			_ = file.Sync() // and Windows, this
			return file.Close()
		}
		return nil
	})
}
