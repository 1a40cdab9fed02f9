//go:build linux

package vmboot

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// wholeMark is on a disk that was written out at the end. It has no journal, so
// without the mark it may hold any mixture of old and new.
const wholeMark = changesDir + "/whole"

// writeOut ends the workload, and leaves the disk for a later machine to read.
func (l *layers) writeOut() error {
	_ = unix.Kill(-1, unix.SIGKILL) // there may be none
	return l.outside(func() error {
		disk, err := os.Open(changesDir)
		if err != nil {
			return err
		}
		defer disk.Close()
		if err := unix.Syncfs(int(disk.Fd())); err != nil {
			return err
		}
		// A rename needs no room on a disk that may be full.
		return errors.Join(os.Rename(wholeMark+".not", wholeMark), unix.Syncfs(int(disk.Fd())))
	})
}

// openRemains takes the place of a root, in a machine that only reads an earlier one's changes.
func openRemains() error {
	if _, err := mountDisk(0, unix.MS_RDONLY, ""); err != nil {
		return err
	}
	if _, err := os.Stat(wholeMark); err != nil {
		return errors.New("the machine stopped before it had written out its disk")
	}
	return nil
}
