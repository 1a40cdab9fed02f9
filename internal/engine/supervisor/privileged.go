//go:build linux

package supervisor

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// checkNoPrivilegedFiles fails if dir holds a file that is setuid, setgid or has capabilities. A write through mmap
// keeps those privileges, so a guest could turn such a file into its own way to root.
func checkNoPrivilegedFiles(dir *os.File) error {
	const setID = fs.ModeSetuid | fs.ModeSetgid
	top := fmt.Sprintf("/proc/self/fd/%d/", dir.Fd())
	return filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return ignoreRemoved(err)
		}
		info, err := entry.Info()
		if err != nil || info.Mode()&(0o111|setID) == 0 {
			return ignoreRemoved(err)
		}
		if size, _ := unix.Lgetxattr(path, "security.capability", nil); size > 0 || info.Mode()&setID != 0 {
			return fmt.Errorf("%q is setuid, setgid or has capabilities, and a guest could rewrite it; "+
				"remove it, or bind the directory read-only", filepath.Join(dir.Name(), strings.TrimPrefix(path, top)))
		}
		return nil
	})
}

// ignoreRemoved returns err, unless it only says that a file was removed during the walk.
func ignoreRemoved(err error) error {
	if os.IsNotExist(err) {
		return nil
	}
	return err
}
