package tree

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// markOwner marks the owner of a regular file or a directory. It does nothing on a filesystem without extended
// attributes, since no engine reads marks from such a filesystem.
func markOwner(file *os.File, owner Owner) error {
	err := setXattr(file, OwnerAttribute, owner.Value())
	if errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	return err
}

// markOwnerAt marks the owner of a symbolic link or a special file.
func markOwnerAt(dir *os.Root, name string, owner Owner) error {
	accessed, err := unix.TimeToTimespec(owner.AccessTime())
	if err != nil {
		return err
	}
	times := []unix.Timespec{accessed, {Nsec: unix.UTIME_OMIT}}
	return inDir(dir, func(fd int) error { return unix.UtimesNanoAt(fd, name, times, unix.AT_SYMLINK_NOFOLLOW) })
}

// markedOwnerOf reads what markOwnerAt wrote.
func markedOwnerOf(info fs.FileInfo) (Owner, bool) {
	return OwnerFromAccessTime(time.Unix(info.Sys().(*syscall.Stat_t).Atim.Unix()))
}
