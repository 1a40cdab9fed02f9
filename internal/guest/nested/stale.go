//go:build linux

package nested

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// hideStaleState keeps dockerd from taking the processes of a guest whose files were saved for its own. It leaves a
// /run alone that is not a directory of the root, since that could be the host's.
func hideStaleState() error {
	if !isRootsDir("/run") {
		return nil
	}
	if err := os.Remove("/run/docker.pid"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	const state = "/run/docker"
	if !isRootsDir(state) {
		return nil
	}
	if err := unix.Mount("tmpfs", state, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=700"); err != nil {
		return fmt.Errorf("mount %s: %w", state, err)
	}
	return nil
}

// isRootsDir reports whether name is a directory on the root's own filesystem, and not a link or another mount.
func isRootsDir(name string) bool {
	var root, found unix.Stat_t
	exists := unix.Lstat("/", &root) == nil && unix.Lstat(name, &found) == nil
	return exists && found.Mode&unix.S_IFMT == unix.S_IFDIR && found.Dev == root.Dev
}
