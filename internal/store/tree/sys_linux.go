package tree

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// maxXattr is the most bytes that Linux allows in an attribute's value, and in a file's list of attributes.
const maxXattr = 64 << 10

// deviceOf returns the numbers of a device file.
func deviceOf(info fs.FileInfo) (major, minor uint32) {
	device := info.Sys().(*syscall.Stat_t).Rdev
	return unix.Major(device), unix.Minor(device)
}

// nextData returns the first range of file, from the offset at up to size, that is not a hole. If the filesystem
// cannot tell, all the rest counts as data.
func nextData(file *os.File, at, size int64) (start, end int64) {
	start, err := file.Seek(at, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) || start >= size {
		return size, size
	}
	if err != nil {
		return at, size
	}
	end, err = file.Seek(start, unix.SEEK_HOLE)
	if err != nil || start < at || end <= start {
		return at, size
	}
	return start, min(end, size)
}

// control calls use with the descriptor of file, which stays open meanwhile.
func control(file *os.File, use func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if controlErr := raw.Control(func(fd uintptr) { err = use(int(fd)) }); controlErr != nil {
		return controlErr
	}
	return err
}

// ReadXattrs returns the extended attributes of file whose names are wanted, or nil if there are none.
func ReadXattrs(file *os.File, wanted func(string) bool) (found map[string][]byte, err error) {
	err = control(file, func(fd int) error {
		size, err := unix.Flistxattr(fd, nil)
		if errors.Is(err, unix.ENOTSUP) {
			return nil
		}
		if err != nil || size == 0 {
			return err
		}
		buf := make([]byte, maxXattr)
		if size, err = unix.Flistxattr(fd, buf); err != nil {
			return err
		}
		for name := range strings.SplitSeq(string(buf[:size]), "\x00") {
			if name == "" || !wanted(name) {
				continue
			}
			size, err := unix.Fgetxattr(fd, name, buf)
			if errors.Is(err, unix.ENODATA) {
				continue // the attribute has been removed since the listing
			}
			if err != nil {
				return fmt.Errorf("attribute %q: %w", name, err)
			}
			if found == nil {
				found = map[string][]byte{}
			}
			found[name] = append([]byte{}, buf[:size]...)
		}
		return nil
	})
	return found, err
}

func setXattr(file *os.File, name string, value []byte) error {
	if err := control(file, func(fd int) error { return unix.Fsetxattr(fd, name, value, 0) }); err != nil {
		return fmt.Errorf("attribute %q: %w", name, err)
	}
	return nil
}

// inDir calls use with a descriptor of dir.
func inDir(dir *os.Root, use func(fd int) error) error {
	file, err := dir.Open(".")
	if err != nil {
		return err
	}
	defer file.Close()
	return control(file, use)
}

// specialTypes has the type bits that mknod takes for each kind of special file.
var specialTypes = map[fs.FileMode]uint32{
	fs.ModeNamedPipe:                  unix.S_IFIFO,
	fs.ModeSocket:                     unix.S_IFSOCK,
	fs.ModeDevice:                     unix.S_IFBLK,
	fs.ModeDevice | fs.ModeCharDevice: unix.S_IFCHR,
}

// makeSpecial makes the FIFO, socket or device e under name in dir, without permissions.
func makeSpecial(dir *os.Root, name string, e provider.Entry) error {
	return inDir(dir, func(fd int) error {
		return unix.Mknodat(fd, name, specialTypes[e.Mode.Type()], int(unix.Mkdev(e.Major, e.Minor)))
	})
}

// specialBits has the bits that chmod takes for the flags of a mode that are not permissions.
var specialBits = map[fs.FileMode]uint32{
	fs.ModeSetuid: unix.S_ISUID,
	fs.ModeSetgid: unix.S_ISGID,
	fs.ModeSticky: unix.S_ISVTX,
}

// setModeAt sets the mode of a special file that has just been made. [os.Root.Chmod] would use fchmodat2, which older
// seccomp profiles forbid.
func setModeAt(dir *os.Root, name string, mode fs.FileMode) error {
	bits := uint32(mode.Perm())
	for flag, bit := range specialBits {
		if mode&flag != 0 {
			bits |= bit
		}
	}
	return inDir(dir, func(fd int) error { return unix.Fchmodat(fd, name, bits, 0) })
}

// times returns t as both an access time and a modification time.
func times(t time.Time) *[2]unix.Timespec {
	spec := unix.Timespec{Sec: t.Unix(), Nsec: int64(t.Nanosecond())}
	return &[2]unix.Timespec{spec, spec}
}

// setTimeAt sets the times of name in dir, without following a symbolic link.
func setTimeAt(dir *os.Root, name string, t time.Time) error {
	return inDir(dir, func(fd int) error { return unix.UtimesNanoAt(fd, name, times(t)[:], unix.AT_SYMLINK_NOFOLLOW) })
}

func setTime(file *os.File, t time.Time) error {
	return control(file, func(fd int) error { return unix.UtimesNanoAt(fd, "", times(t)[:], unix.AT_EMPTY_PATH) })
}
