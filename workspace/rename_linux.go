package workspace

import (
	"errors"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// renameNoReplace renames from to to, and fails if to exists, even if an editor has saved it at this moment.
func renameNoReplace(root *os.Root, from, to string) error {
	var dirs [2]int
	for i, name := range []string{from, to} {
		dir, err := root.OpenFile(path.Dir(name), os.O_RDONLY|unix.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		defer dir.Close()
		dirs[i] = int(dir.Fd())
	}
	err := unix.Renameat2(dirs[0], path.Base(from), dirs[1], path.Base(to), unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOSYS) { // as on NFS
		return root.Rename(from, to)
	}
	return err
}
