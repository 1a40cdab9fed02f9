//go:build unix

package e2b

import (
	"fmt"
	"os"
	"syscall"
)

// makePrivate lets only this process's user into dir, and refuses a directory that another user owns.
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
