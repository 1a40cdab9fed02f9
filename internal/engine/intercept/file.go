//go:build linux

package intercept

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const statMask = unix.STATX_BASIC_STATS | unix.STATX_BTIME | unix.STATX_MNT_ID

// A file is the server's own handle on something that the caller can reach. It gives no access to the contents.
type file struct {
	fd   int
	stat unix.Statx_t
	// mount is nil for a file that is on none of the server's overlays, such as one in a bind.
	mount *mount
	// theirs is the caller's descriptor by which it was opened, or -1.
	theirs int
}

func (f *file) close() { unix.Close(f.fd) }

// path leads to the file itself, even if that is a symbolic link or has been deleted.
func (f *file) path() string { return "/proc/self/fd/" + strconv.Itoa(f.fd) }

func (f *file) is(kind uint16) bool { return f.stat.Mode&unix.S_IFMT == kind }

// isLower reports whether the file has yet to be copied up. Copying it would set its change time.
func (f *file) isLower() bool {
	return f.mount != nil && timeOf(f.stat.Ctime).Before(f.mount.since)
}

// isForeign reports, without root, whether the file is of another user of the host. No overlay can copy it up.
func (f *file) isForeign() bool { return f.stat.Uid != 0 || f.stat.Gid != 0 }

// isDeleted reports whether the file has lost its last name by now.
func (f *file) isDeleted() bool {
	var stat unix.Stat_t
	return unix.Fstat(f.fd, &stat) == nil && stat.Nlink == 0
}

// An identity tells a file from all others for as long as it is open.
type identity struct{ device, inode uint64 }

func identityOf(stat *unix.Statx_t) identity {
	return identity{unix.Mkdev(stat.Dev_major, stat.Dev_minor), stat.Ino}
}

func timeOf(t unix.StatxTimestamp) time.Time { return time.Unix(t.Sec, int64(t.Nsec)) }

func (s *Server) open(dir int, path string, flags int) (*file, error) {
	fd, err := unix.Openat(dir, path, flags|unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return s.adopt(fd)
}

// adopt makes a file of one of the server's descriptors, or closes that.
func (s *Server) adopt(fd int) (*file, error) {
	f := &file{fd: fd, theirs: -1}
	err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, statMask, &f.stat)
	if err == nil {
		err = s.noteMount(f)
	}
	if err != nil {
		f.close()
		return nil, err
	}
	f.mount = s.mounts[f.stat.Mnt_id]
	return f, nil
}

// errElsewhere means that a call is about no file of the server's.
var errElsewhere = errors.New("the file is not on an overlay of the sandbox")

// pass is the reply to a call whose file could not be opened. If the call is about nothing of the server's, the kernel
// carries it out or says what is wrong with it. Otherwise it fails, so that no file is shown with the wrong owner.
func pass(err error) reply {
	if errors.Is(err, errElsewhere) || errors.Is(err, unix.ENOENT) {
		return proceed
	}
	return finish(err)
}

// openAnyFD opens what one of the caller's descriptors refers to.
func (s *Server) openAnyFD(c *call, fd int) (*file, error) {
	if fd < 0 {
		return nil, errElsewhere
	}
	f, err := s.open(unix.AT_FDCWD, c.procDir()+"/fd/"+strconv.Itoa(fd), 0)
	if err != nil {
		return nil, err
	}
	f.theirs = fd
	return f, nil
}

// openFD is openAnyFD for a file on an overlay.
func (s *Server) openFD(c *call, fd int) (*file, error) {
	f, err := s.openAnyFD(c, fd)
	if err != nil {
		return nil, err
	}
	if f.mount == nil {
		f.close()
		return nil, errElsewhere
	}
	return f, nil
}

// openChild opens one name in a directory, and follows no link.
func (s *Server) openChild(dir *file, name string) (*file, error) {
	if !isPlainName(name) {
		return nil, errElsewhere
	}
	return s.open(dir.fd, name, unix.O_NOFOLLOW)
}

func isPlainName(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.Contains(name, "/")
}

// openAt opens the file that a call names by a descriptor, in the argument numbered arg, and a path, in the next one.
// The sentry names a file in three ways: by the descriptor alone, by one name in a directory, and by the number of a
// descriptor in its /proc/self/fd. No other path is followed.
func (s *Server) openAt(c *call, arg int) (*file, error) {
	name, ok := c.nameArg(arg + 1)
	if !ok {
		return nil, errElsewhere
	}
	if name == "" {
		return s.openFD(c, c.intArg(arg))
	}
	dir, err := s.openAnyFD(c, c.intArg(arg))
	if err != nil {
		return nil, err
	}
	defer dir.close()
	if dir.mount == nil {
		fd, err := strconv.Atoi(name)
		if err != nil || !isOnProc(dir) {
			return nil, errElsewhere
		}
		return s.openFD(c, fd)
	}
	f, err := s.openChild(dir, name)
	if err != nil {
		return nil, err
	}
	if f.mount == nil { // something else is mounted there
		f.close()
		return nil, errElsewhere
	}
	return f, nil
}

func isOnProc(f *file) bool {
	var stat unix.Statfs_t
	return unix.Fstatfs(f.fd, &stat) == nil && stat.Type == unix.PROC_SUPER_MAGIC
}
