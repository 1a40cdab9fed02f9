//go:build linux

package intercept

import "golang.org/x/sys/unix"

// Releases of gVisor before mid-2026 make these calls in place of statx and renameat2.

// fstat answers fstat(fd, result).
func (h *handler) fstat(c *call) reply {
	result := c.args[1]
	c.args[1] = 0 // as for statx with no path
	return h.stat(c, func(c *call, stat *unix.Statx_t) error { return c.write(result, bytesOf(asStat(stat))) })
}

// fstatat answers fstatat(dir, path, result, flags).
func (h *handler) fstatat(c *call) reply {
	return h.stat(c, func(c *call, stat *unix.Statx_t) error { return c.write(c.args[2], bytesOf(asStat(stat))) })
}

// renameat answers renameat(oldDir, oldName, newDir, newName).
func (h *handler) renameat(c *call) reply {
	c.args[4] = 0 // as for renameat2 with no flags
	return h.renameat2(c)
}

// asStat converts a result of statx to one of fstat.
func asStat(from *unix.Statx_t) *unix.Stat_t {
	to := &unix.Stat_t{
		Ino: from.Ino, Mode: uint32(from.Mode), Uid: from.Uid, Gid: from.Gid,
		Size: int64(from.Size), Blocks: int64(from.Blocks),
	}
	setInteger(&to.Dev, unix.Mkdev(from.Dev_major, from.Dev_minor))
	setInteger(&to.Rdev, unix.Mkdev(from.Rdev_major, from.Rdev_minor))
	setInteger(&to.Nlink, uint64(from.Nlink))
	setInteger(&to.Blksize, uint64(from.Blksize))
	setTime := func(to *unix.Timespec, from unix.StatxTimestamp) {
		setInteger(&to.Sec, uint64(from.Sec))
		setInteger(&to.Nsec, uint64(from.Nsec))
	}
	setTime(&to.Atim, from.Atime)
	setTime(&to.Mtim, from.Mtime)
	setTime(&to.Ctim, from.Ctime)
	return to
}

// setInteger sets a field whose type differs between architectures.
func setInteger[T int32 | int64 | uint32 | uint64](field *T, value uint64) { *field = T(value) }
