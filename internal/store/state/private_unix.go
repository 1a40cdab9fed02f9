//go:build unix

package state

import (
	"fmt"
	"os"
	"syscall"
)

// makePrivate closes dir to other users. It fails if dir belongs to another user.
func makePrivate(dir string) error {
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && int(stat.Uid) != os.Geteuid() {
		return fmt.Errorf("%s belongs to user %d; each user needs a directory of their own", dir, stat.Uid)
	}
	if info.Mode().Perm() == 0o700 {
		return nil
	}
	return os.Chmod(dir, 0o700)
}
