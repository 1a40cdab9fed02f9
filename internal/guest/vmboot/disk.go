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
	// top is a descriptor of changesDir. It is opened at the mount, so that syncfs reports every failure since then.
	top int
}

// mountChanges mounts the changes disk at changesDir, which replays the disk's journal.
func mountChanges() (changesDisk, error) {
	if err := mountDisk(0, 0, changesOptions); err != nil {
		return changesDisk{}, err
	}
	top, err := unix.Open(changesDir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	return changesDisk{top}, os.NewSyscallError("open "+changesDir, err)
}

// Sync writes out the page cache, and ends the machine if that fails. After a failure the page cache no longer knows
// what is unwritten, while the journal still has all that an earlier Sync wrote, for a salvage to read.
func (d changesDisk) Sync() error {
	if err := unix.Syncfs(d.top); err != nil {
		d.abort(err)
	}
	return nil
}

// abort shuts the filesystem down without committing its journal, tells the host why, and ends the machine.
func (d changesDisk) abort(cause error) {
	_ = unix.IoctlSetPointerInt(d.top, ioctlShutDown, withoutCommit) // the exit follows at once anyway
	fmt.Fprintf(os.Stderr, "sandbox-agent: %s: %v\n", bootconfig.WriteFailure, cause)
	os.Exit(1)
}

// killAndSync ends the workload, and leaves all that it wrote on the disk, for a later machine to read.
func (d changesDisk) killAndSync() error {
	_ = unix.Kill(-1, unix.SIGKILL) // there may be no process
	return d.Sync()
}

// FreezeDisk stops all writes, and lists the free extents. The freeze commits the journal too, so no replay can bring
// back a file that had those blocks.
func (d changesDisk) FreezeDisk() ([]wire.Extent, error) {
	if err := unix.IoctlSetInt(d.top, ioctlFreeze, 0); err != nil {
		return nil, fmt.Errorf("freeze the disk: %w", err)
	}
	free, err := freeExtents(d.top)
	if err != nil {
		_ = d.ThawDisk() // ThawDisk ends the machine rather than fail
		return nil, fmt.Errorf("list the disk's free space: %w", err)
	}
	return free, nil
}

// ThawDisk ends the machine if it fails, since every write would wait for ever.
func (d changesDisk) ThawDisk() error {
	if err := unix.IoctlSetInt(d.top, ioctlThaw, 0); err != nil {
		d.abort(err)
	}
	return nil
}
