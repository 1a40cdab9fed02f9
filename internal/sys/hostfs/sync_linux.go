package hostfs

import (
	"os"

	"golang.org/x/sys/unix"
)

// SyncTree makes all under a directory durable. For many files, it is quickest to sync the filesystem.
func SyncTree(dir string) error {
	file, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer file.Close()
	return unix.Syncfs(int(file.Fd()))
}
