//go:build linux

package intercept

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// statMask is what the server asks statx(2) for.
const statMask = unix.STATX_BASIC_STATS | unix.STATX_BTIME | unix.STATX_MNT_ID

// A file is the server's own handle on something that the caller can reach. It gives no access to the contents.
type file struct {
	fd   int
	stat unix.Statx_t
	// mount is nil for a file that is on none of the server's overlays, such as one in a bind.
	mount *mount
	// callerFD is the caller's descriptor by which the file was opened, or -1.
	callerFD int
}

func (f *file) close() { unix.Close(f.fd) }

// path returns a path that leads to the file itself, even if the file is a symbolic link or has been deleted.
func (f *file) path() string { return "/proc/self/fd/" + strconv.Itoa(f.fd) }

// is reports whether the file has the type kind, such as S_IFDIR.
func (f *file) is(kind uint16) bool { return f.stat.Mode&unix.S_IFMT == kind }

// isLower reports whether the file has yet to be copied up. Copying it would set its change time.
func (f *file) isLower() bool {
	return f.mount != nil && timeOf(f.stat.Ctime).Before(f.mount.mountedAt)
}

// isOtherUsers reports whether the file belongs to another user of the host, which is meaningful only without root. No
// overlay can copy such a file up.
func (f *file) isOtherUsers() bool { return f.stat.Uid != 0 || f.stat.Gid != 0 }

// isDeleted reports whether the file has lost its last name by now.
func (f *file) isDeleted() bool {
	var stat unix.Stat_t
	return unix.Fstat(f.fd, &stat) == nil && stat.Nlink == 0
}

// An identity tells a file from all others for as long as it is open.
type identity struct{ device, inode uint64 }

// identityOf returns the identity of the file that stat describes.
func identityOf(stat *unix.Statx_t) identity {
	return identity{unix.Mkdev(stat.Dev_major, stat.Dev_minor), stat.Ino}
}

func timeOf(t unix.StatxTimestamp) time.Time { return time.Unix(t.Sec, int64(t.Nsec)) }

// open opens path, relative to the descriptor dir, with O_PATH and flags.
func (h *handler) open(dir int, path string, flags int) (*file, error) {
	fd, err := unix.Openat(dir, path, flags|unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return h.fileFromFD(fd)
}

// fileFromFD returns the file for one of the server's own descriptors. It closes the descriptor on failure.
func (h *handler) fileFromFD(fd int) (*file, error) {
	f := &file{fd: fd, callerFD: -1}
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, statMask, &f.stat); err != nil {
		f.close()
		return nil, err
	}
	if err := h.noteMount(f); err != nil {
		f.close()
		return nil, err
	}
	f.mount = h.mounts[f.stat.Mnt_id]
	return f, nil
}

// errNotOnOverlay means that a call is not about a file on the server's overlays.
var errNotOnOverlay = errors.New("the file is not on an overlay of the sandbox")

// replyToOpenError returns the reply to a call whose file could not be opened. If the call is not about the server's
// overlays, the kernel carries it out or says what is wrong with it. Otherwise the call fails, so that no file is
// shown with the wrong owner.
func replyToOpenError(err error) reply {
	if errors.Is(err, errNotOnOverlay) || errors.Is(err, unix.ENOENT) {
		return proceed
	}
	return finish(err)
}

// openAnyFD opens what one of the caller's descriptors refers to.
func (h *handler) openAnyFD(c *call, fd int) (*file, error) {
	if fd < 0 {
		return nil, errNotOnOverlay
	}
	f, err := h.open(unix.AT_FDCWD, c.procDir()+"/fd/"+strconv.Itoa(fd), 0)
	if err != nil {
		return nil, err
	}
	f.callerFD = fd
	return f, nil
}

// openFD is openAnyFD for a file on an overlay.
func (h *handler) openFD(c *call, fd int) (*file, error) {
	f, err := h.openAnyFD(c, fd)
	if err != nil {
		return nil, err
	}
	if f.mount == nil {
		f.close()
		return nil, errNotOnOverlay
	}
	return f, nil
}

// openChild opens one name in a directory, and follows no link.
func (h *handler) openChild(dir *file, name string) (*file, error) {
	if !isPlainName(name) {
		return nil, errNotOnOverlay
	}
	return h.open(dir.fd, name, unix.O_NOFOLLOW)
}

// isPlainName reports whether name is one element of a path, other than "." and "..".
func isPlainName(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.Contains(name, "/")
}

// openAt opens the file that a call names by a descriptor, in the argument numbered arg, and a path, in the next one.
// The sentry names a file in three ways: by the descriptor alone, by one name in a directory, and by the number of a
// descriptor in its /proc/self/fd. No other path is followed.
func (h *handler) openAt(c *call, arg int) (*file, error) {
	name, ok := c.nameArg(arg + 1)
	if !ok {
		return nil, errNotOnOverlay
	}
	if name == "" {
		return h.openFD(c, c.intArg(arg))
	}
	dir, err := h.openAnyFD(c, c.intArg(arg))
	if err != nil {
		return nil, err
	}
	defer dir.close()
	if dir.mount == nil {
		fd, err := strconv.Atoi(name)
		if err != nil || !isOnProc(dir) {
			return nil, errNotOnOverlay
		}
		return h.openFD(c, fd)
	}
	f, err := h.openChild(dir, name)
	if err != nil {
		return nil, err
	}
	if f.mount == nil { // something else is mounted there
		f.close()
		return nil, errNotOnOverlay
	}
	return f, nil
}

// isOnProc reports whether f is in a proc filesystem.
func isOnProc(f *file) bool {
	var stat unix.Statfs_t
	return unix.Fstatfs(f.fd, &stat) == nil && stat.Type == unix.PROC_SUPER_MAGIC
}
