package jailfs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// hasFailedWriteback reports whether writing out file has failed and no fsync has reported that yet. It waits
// for the writes that are under way, and starts none.
func hasFailedWriteback(file *os.File) bool {
	err := unix.SyncFileRange(int(file.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WAIT_BEFORE)
	return errors.Is(err, unix.EIO) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT)
}
