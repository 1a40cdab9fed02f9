//go:build unix

package fileops

import (
	"io/fs"
	"syscall"
)

// NonBlock keeps the open of a FIFO from waiting for its other end.
const NonBlock = syscall.O_NONBLOCK | syscall.O_NOCTTY

// Owner returns the ids that own a file.
func Owner(info fs.FileInfo) (uid, gid int) {
	if st, ok := info.Sys().(*syscall.Stat_t); ok {
		return int(st.Uid), int(st.Gid)
	}
	return 0, 0
}

// SharedInode identifies a file that has more than one name.
func SharedInode(info fs.FileInfo) (id [2]uint64, shared bool) {
	st, ok := info.Sys().(*syscall.Stat_t)
	if !ok {
		return id, false
	}
	return [2]uint64{uint64(st.Dev), st.Ino}, st.Nlink > 1 //nolint:unconvert // Dev's type varies
}

// Allocated returns the bytes that a file takes on its disk.
func Allocated(info fs.FileInfo) int64 {
	if stat, ok := info.Sys().(*syscall.Stat_t); ok {
		return stat.Blocks * 512
	}
	return info.Size()
}
