package hostfs

import (
	"os"

	"golang.org/x/sys/unix"
)

// SyncTree makes everything under dir durable. It syncs the whole filesystem, which is quickest for many files.
func SyncTree(dir string) error {
	file, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer file.Close()
	return unix.Syncfs(int(file.Fd()))
}
