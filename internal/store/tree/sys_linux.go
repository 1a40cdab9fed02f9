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

const maxXattr = 64 << 10

func deviceOf(info fs.FileInfo) (major, minor uint32) {
	device := info.Sys().(*syscall.Stat_t).Rdev
	return unix.Major(device), unix.Minor(device)
}

// nextData returns the first stretch from at that is not a hole.
func nextData(file *os.File, at, size int64) (start, end int64) {
	start, err := file.Seek(at, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) || start >= size {
		return size, size
	}
	if err == nil {
		end, err = file.Seek(start, unix.SEEK_HOLE)
	}
	if err != nil || start < at || end <= start {
		return at, size
	}
	return start, min(end, size)
}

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

func readXattrs(file *os.File, wanted func(string) bool) (found map[string][]byte, err error) {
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
			switch size, err := unix.Fgetxattr(fd, name, buf); {
			case errors.Is(err, unix.ENODATA):
			case err != nil:
				return fmt.Errorf("attribute %q: %w", name, err)
			case found == nil:
				found = map[string][]byte{}
				fallthrough
			default:
				found[name] = append([]byte{}, buf[:size]...)
			}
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

func inDir(dir *os.Root, use func(fd int) error) error {
	file, err := dir.Open(".")
	if err != nil {
		return err
	}
	defer file.Close()
	return control(file, use)
}

var specialTypes = map[fs.FileMode]uint32{
	fs.ModeNamedPipe: unix.S_IFIFO, fs.ModeSocket: unix.S_IFSOCK, fs.ModeDevice: unix.S_IFBLK, fs.ModeDevice | fs.ModeCharDevice: unix.S_IFCHR,
}

func makeSpecial(dir *os.Root, name string, e provider.Entry) error {
	return inDir(dir, func(fd int) error {
		return unix.Mknodat(fd, name, specialTypes[e.Mode.Type()], int(unix.Mkdev(e.Major, e.Minor)))
	})
}

// setModeAt is for a special file that has just been made. [os.Root] would use fchmodat2, which older seccomp profiles forbid.
func setModeAt(dir *os.Root, name string, mode fs.FileMode) error {
	bits := uint32(mode.Perm())
	for flag, bit := range map[fs.FileMode]uint32{fs.ModeSetuid: unix.S_ISUID, fs.ModeSetgid: unix.S_ISGID, fs.ModeSticky: unix.S_ISVTX} {
		if mode&flag != 0 {
			bits |= bit
		}
	}
	return inDir(dir, func(fd int) error { return unix.Fchmodat(fd, name, bits, 0) })
}

func times(t time.Time) *[2]unix.Timespec {
	spec := unix.Timespec{Sec: t.Unix(), Nsec: int64(t.Nanosecond())}
	return &[2]unix.Timespec{spec, spec}
}

func setTimeAt(dir *os.Root, name string, t time.Time) error {
	return inDir(dir, func(fd int) error { return unix.UtimesNanoAt(fd, name, times(t)[:], unix.AT_SYMLINK_NOFOLLOW) })
}

func setTime(file *os.File, t time.Time) error {
	return control(file, func(fd int) error { return unix.UtimesNanoAt(fd, "", times(t)[:], unix.AT_EMPTY_PATH) })
}
