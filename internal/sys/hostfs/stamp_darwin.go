package hostfs

import (
	"io/fs"
	"syscall"
)

// changeOf returns a file's change time and inode number.
func changeOf(info fs.FileInfo) (nanoseconds int64, inode uint64) {
	stat := info.Sys().(*syscall.Stat_t)
	return stat.Ctimespec.Nano(), stat.Ino
}
