//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// maxCheckedDepth bounds the memory that checkNoPrivilegedFiles takes, since an earlier guest may have made the tree.
const maxCheckedDepth = 256

// checkNoPrivilegedFiles fails if dir is or holds a file that is setuid, setgid or has capabilities. A write through
// mmap keeps those privileges, so a guest could turn such a file into its own way to root.
func checkNoPrivilegedFiles(dir *os.File, depth int) error {
	top := fmt.Sprint("/proc/self/fd/", dir.Fd())
	info, err := dir.Stat()
	if err != nil {
		return err
	}
	if !info.IsDir() {
		return checkNotPrivileged(top, dir.Name(), info)
	}
	if depth == maxCheckedDepth {
		return fmt.Errorf("%.200q... is more than %d directories deep; remove it, or make the bind read-only",
			dir.Name(), maxCheckedDepth)
	}
	entries, err := os.ReadDir(top)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if entry.IsDir() || entry.Type().IsRegular() {
			if err := checkEntryNotPrivileged(dir, entry.Name(), depth+1); ignoreRemoved(err) != nil {
				return err
			}
		}
	}
	return nil
}

// checkEntryNotPrivileged is checkNoPrivilegedFiles for a name in dir. It opens that one name, since a whole path may
// be longer than the kernel takes.
func checkEntryNotPrivileged(dir *os.File, name string, depth int) error {
	path := dir.Name() + "/" + name
	fd, err := unix.Openat(int(dir.Fd()), name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	entry := os.NewFile(uintptr(fd), path)
	defer entry.Close()
	return checkNoPrivilegedFiles(entry, depth)
}

// checkNotPrivileged checks the one file at path, which the user knows as name.
func checkNotPrivileged(path, name string, info fs.FileInfo) error {
	const setID = fs.ModeSetuid | fs.ModeSetgid
	if info.Mode()&(0o111|setID) == 0 {
		return nil
	}
	if size, _ := unix.Getxattr(path, "security.capability", nil); size > 0 || info.Mode()&setID != 0 {
		return fmt.Errorf("%q is setuid, setgid or has capabilities, and a guest could rewrite it; "+
			"remove it, or make the bind read-only", name)
	}
	return nil
}

// ignoreRemoved returns err, unless it only says that a file was removed during the walk.
func ignoreRemoved(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
