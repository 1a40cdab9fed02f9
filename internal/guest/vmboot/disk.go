//go:build linux

package vmboot

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/proto/wire"
)

// changesDir is where the first disk is mounted.
const changesDir = "/a"

// changesOptions stop the machine when the host refuses a write, before the journal can give a file
// blocks that were never written. Without nodioread_nolock, ext4 commits first and such blocks read as zeros.
const changesOptions = "noinit_itable,data=ordered,nodioread_nolock,data_err=abort,errors=panic"

// These requests have the same numbers on every supported processor.
const (
	ioctlFreeze   = 0xc0045877 // FIFREEZE
	ioctlThaw     = 0xc0045878 // FITHAW
	ioctlShutDown = 0x8004587d // EXT4_IOC_SHUTDOWN
	withoutCommit = 2          // EXT4_GOING_FLAGS_NOLOGFLUSH
)

// A changesDisk is the filesystem on the first disk. It is a [guest.Disk].
type changesDisk struct {
	// top is opened at the mount, so that syncfs reports every failure since then.
	top int
}

func mountChanges() (changesDisk, error) {
	if _, err := mountDisk(0, 0, changesOptions); err != nil {
		return changesDisk{}, err
	}
	top, err := unix.Open(changesDir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	return changesDisk{top}, os.NewSyscallError("open "+changesDir, err)
}

// Sync ends the machine if it fails. The page cache no longer knows what is unwritten then, while
// the journal still has all that an earlier Sync wrote, for a salvage to read.
func (d changesDisk) Sync() error {
	if err := unix.Syncfs(d.top); err != nil {
		d.fail(err)
	}
	return nil
}

func (d changesDisk) fail(cause error) {
	_ = unix.IoctlSetPointerInt(d.top, ioctlShutDown, withoutCommit) // the exit follows at once anyway
	fmt.Fprintf(os.Stderr, "sandbox-agent: %s: %v\n", bootconfig.WriteFailure, cause)
	os.Exit(1)
}

// writeOut ends the workload, and leaves all that it wrote for a later machine to read.
func (d changesDisk) writeOut() error {
	_ = unix.Kill(-1, unix.SIGKILL) // there may be none
	return d.Sync()
}

// FreezeDisk commits the journal too, so no replay can bring back a file that had the free blocks.
func (d changesDisk) FreezeDisk() ([]wire.Extent, error) {
	if err := unix.IoctlSetInt(d.top, ioctlFreeze, 0); err != nil {
		return nil, fmt.Errorf("freeze the disk: %w", err)
	}
	free, err := freeExtents(d.top)
	if err != nil {
		_ = d.ThawDisk() // it does not return a failure
		return nil, fmt.Errorf("list the disk's free space: %w", err)
	}
	return free, nil
}

// ThawDisk ends the machine if it fails, since every write would wait for ever.
func (d changesDisk) ThawDisk() error {
	if err := unix.IoctlSetInt(d.top, ioctlThaw, 0); err != nil {
		d.fail(err)
	}
	return nil
}
