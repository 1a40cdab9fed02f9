package hostfs

import "golang.org/x/sys/unix"

// IsInMemory reports whether dir is on a filesystem that has no disk.
func IsInMemory(dir string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(dir, &fs) == nil && (fs.Type == unix.TMPFS_MAGIC || fs.Type == unix.RAMFS_MAGIC)
}
