//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// checkNoPrivilegedFiles fails if dir is or holds a file that is setuid, setgid or has capabilities. A write through mmap
// keeps those privileges, so a guest could turn such a file into its own way to root.
func checkNoPrivilegedFiles(dir *os.File) error {
	top := fmt.Sprint("/proc/self/fd/", dir.Fd())
	info, err := dir.Stat()
	if err != nil {
		return err
	}
	if !info.IsDir() {
		return checkNotPrivileged(top, dir.Name(), info)
	}
	return filepath.WalkDir(top+"/", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return ignoreRemoved(err)
		}
		info, err := entry.Info()
		if err != nil {
			return ignoreRemoved(err)
		}
		return checkNotPrivileged(path, dir.Name()+strings.TrimPrefix(path, top), info)
	})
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
