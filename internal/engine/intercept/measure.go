//go:build linux

package intercept

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/procwatch"
)

// A tally is what a measurement has found.
type tally struct {
	bytes, names int64
	// hasDeleted says that some files had been deleted. Their space is freed when they are closed, which is not seen.
	hasDeleted bool
}

// add counts one name. The names of one file share its cost, so that no list of files has to be kept.
func (t *tally) add(stat *unix.Statx_t) {
	cost := max(allocated(stat), blockSize)
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR && stat.Nlink > 1 {
		cost = cost/int64(stat.Nlink) + nameSize
	}
	t.bytes += cost
	t.names++
}

// errMoved means that a directory was renamed during measureTree, which must then start again.
var errMoved = errors.New("a directory was moved")

// measure adds up the upper directories, and the files that have no name there but are still open.
func (h *handler) measure() (found tally, err error) {
	// The guest's calls wait meanwhile, but for those that had been allowed already.
	const attempts = 10
	for range attempts {
		found, err = measureTree(int(h.changes.Fd()))
		if !errors.Is(err, errMoved) {
			break
		}
	}
	if err != nil {
		return found, err
	}
	counted := map[identity]bool{}
	// The sentry is one of this process's children, and its own children share its descriptors.
	for _, pid := range procwatch.Children(os.Getpid()) {
		// A process that cannot be read has ended.
		_ = eachOpenFile("/proc/"+strconv.Itoa(pid), func(_ int, path string, stat *unix.Statx_t) {
			isDeleted := stat.Nlink == 0 && !counted[identityOf(stat)]
			if isDeleted && (h.mounts[stat.Mnt_id] != nil || h.isFilestore(path, stat)) {
				counted[identityOf(stat)] = true
				found.add(stat)
				found.hasDeleted = true
			}
		})
	}
	return found, nil
}

// isFilestore reports whether a descriptor's link in /proc leads to the nameless file in which gVisor keeps the
// contents of its own overlay. That shares the limit.
func (h *handler) isFilestore(link string, stat *unix.Statx_t) bool {
	if stat.Nlink != 0 || identityOf(stat).device != h.changesDevice {
		return false
	}
	target, _ := os.Readlink(link) // the descriptor may have been closed
	return strings.HasPrefix(filepath.Base(target), "runsc-filestore-")
}

// eachOpenFile visits the descriptors of the process whose directory in /proc is given.
func eachOpenFile(process string, visit func(fd int, link string, stat *unix.Statx_t)) error {
	dir, err := os.Open(process + "/fd")
	if err != nil {
		return err
	}
	defer dir.Close()
	for {
		names, err := dir.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		for _, name := range names {
			var stat unix.Statx_t
			fd, err := strconv.Atoi(name)
			if err == nil && unix.Statx(int(dir.Fd()), name, unix.AT_STATX_DONT_SYNC, statMask, &stat) == nil {
				visit(fd, dir.Name()+"/"+name, &stat)
			}
		}
	}
}

// A dirPosition is where the listing of a directory is to go on.
type dirPosition struct {
	dir    identity
	offset int64
}

// measureTree adds up the tree under the descriptor top. It holds only one descriptor, and a dirPosition for each
// level, however deep or wide a guest has made the tree.
func measureTree(top int) (found tally, _ error) {
	dir, current, err := openDir(top, ".")
	if err != nil {
		return found, err
	}
	defer func() { unix.Close(dir) }()
	var above []dirPosition
	buf := make([]byte, blockSize)
	for offset := int64(0); ; {
		child, next, err := tallyUntilDir(dir, offset, buf, &found)
		if err != nil {
			return found, err
		}
		if child == "" && len(above) == 0 {
			return found, nil
		}
		isFinished := child == ""
		if isFinished {
			child = ".."
		}
		opened, reached, err := openDir(dir, child)
		switch {
		case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
			if isFinished {
				return found, errMoved
			}
			offset = next
			continue
		case err != nil:
			return found, err
		}
		unix.Close(dir)
		dir = opened
		if isFinished {
			parent := above[len(above)-1]
			if reached != parent.dir {
				return found, errMoved
			}
			above = above[:len(above)-1]
			offset = parent.offset
		} else {
			above = append(above, dirPosition{dir: current, offset: next})
			offset = 0
		}
		current = reached
	}
}

// openDir opens a directory in parent for listing, and returns its identity too. It follows no link.
func openDir(parent int, name string) (fd int, _ identity, _ error) {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, identity{}, err
	}
	var stat unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, statMask, &stat); err != nil {
		unix.Close(fd)
		return 0, identity{}, err
	}
	return fd, identityOf(&stat), nil
}

// tallyUntilDir counts a directory's entries from offset on, up to and including the first that is a directory. It
// returns that one's name and the offset after it, or no name at the end.
func tallyUntilDir(dir int, offset int64, buf []byte, found *tally) (child string, next int64, _ error) {
	// These are offsets in the kernel's struct linux_dirent64.
	const nextOffset, lengthOffset, nameOffset = 8, 16, 19
	if _, err := unix.Seek(dir, offset, io.SeekStart); err != nil {
		return "", 0, err
	}
	for {
		n, err := unix.Getdents(dir, buf)
		if n == 0 || errors.Is(err, unix.ENOENT) { // the end, or the directory has been removed
			return "", 0, nil
		}
		if err != nil {
			return "", 0, err
		}
		for records := buf[:n]; len(records) > 0; {
			record := records[:binary.NativeEndian.Uint16(records[lengthOffset:])]
			records = records[len(record):]
			rawName, _, _ := bytes.Cut(record[nameOffset:], []byte{0})
			name := string(rawName)
			if !isPlainName(name) {
				continue
			}
			var stat unix.Statx_t
			err := unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW, statMask, &stat)
			if errors.Is(err, unix.ENOENT) {
				continue
			}
			if err != nil {
				return "", 0, err
			}
			found.add(&stat)
			if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
				return name, int64(binary.NativeEndian.Uint64(record[nextOffset:])), nil
			}
		}
	}
}
