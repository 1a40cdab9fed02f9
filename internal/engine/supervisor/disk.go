//go:build linux

package supervisor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// diskOptions give freed blocks back to the host, and stop the filesystem at a write that the host refuses. Otherwise
// the guest would go on, and read zeros there. Older kernels heed data_err only with nodioread_nolock.
const diskOptions = "noinit_itable,discard,errors=remount-ro,data_err=abort,nodioread_nolock"

// failedFile exists in a plan's Work once a write to the disk is known to have failed.
const failedFile = "disk-failed"

var (
	errDiskFailed = errors.New("the host's disk was full or failed, and refused some of the guest's latest writes")
	errDiskTorn   = errors.New("the host stopped while the guest's disk, which has no journal, was in use")
)

// A mountedDisk is the plan's Disk, once it is mounted.
type mountedDisk struct {
	// root is open from the mount on, so that a sync through it reports every failed write.
	root *os.File
	// hadFailed says that a write failed under an earlier supervisor.
	hadFailed bool
}

// mountDisk mounts the plan's Disk at target, through a loop device.
func (s *supervisor) mountDisk(target string) error {
	device, err := attachLoop(s.Disk)
	if err != nil {
		return fmt.Errorf("attach a loop device: %w", err)
	}
	defer device.Close()
	options := diskOptions
	if s.OnlyChanges {
		before, err := readSuperblock(device)
		switch {
		case err != nil:
			return err
		case !before.hasJournal && !before.isClean:
			return errDiskTorn
		case !before.hasJournal:
			options = "noinit_itable"
		}
	}
	if err := os.Mkdir(target, 0o755); err != nil {
		return err
	}
	if err := mount(device.Name(), target, "ext4", unix.MS_NODEV|unix.MS_NOATIME, options); err != nil {
		return err
	}
	root, err := os.Open(target)
	if err != nil {
		return err
	}
	after, err := readSuperblock(device) // the mount has copied an aborted journal's error to the superblock
	s.disk.Store(&mountedDisk{root: root, hadFailed: after.hasErrors || s.isMarkedFailed()})
	return err
}

// A superblock is the part of an ext4 superblock that describes the filesystem's health.
type superblock struct{ hasJournal, isClean, hasErrors bool }

// readSuperblock reads the superblock of the ext4 filesystem on device.
func readSuperblock(device *os.File) (superblock, error) {
	const start, stateAt, featuresAt = 1024, 0x3a, 0x5c
	const stateClean, stateErrors, featureJournal = 1, 2, 4
	block := make([]byte, 1024)
	if _, err := device.ReadAt(block, start); err != nil {
		return superblock{}, err
	}
	state := binary.LittleEndian.Uint16(block[stateAt:])
	features := binary.LittleEndian.Uint32(block[featuresAt:])
	return superblock{
		hasJournal: features&featureJournal != 0,
		isClean:    state&stateClean != 0,
		hasErrors:  state&stateErrors != 0,
	}, nil
}

// isMarkedFailed reports whether a supervisor has written failedFile.
func (s *supervisor) isMarkedFailed() bool {
	_, err := os.Stat(filepath.Join(s.Work, failedFile))
	return err == nil
}

// syncDisk writes out the plan's Disk. It fails if any write to the disk has ever failed, since what was read from the
// disk may then differ from what the guest wrote.
func (s *supervisor) syncDisk() error {
	disk := s.disk.Load()
	if disk == nil || s.OnlyChanges {
		return nil
	}
	dataErr := unix.Syncfs(int(disk.root.Fd()))
	journalErr := disk.root.Sync() // waits for the journal, and fails if the journal has been aborted
	if dataErr != nil || journalErr != nil {
		s.hasDiskFailed.Store(true)
		// A salvage must know too. If the host has no room even for this, the journal has been aborted, and says so.
		_ = os.WriteFile(filepath.Join(s.Work, failedFile), nil, 0o600)
	}
	if s.hasDiskFailed.Load() { // the kernel reports a failure once only
		return errDiskFailed
	}
	return nil
}

// discardDisk shuts down a disk that is about to be deleted, so that its unmount need not write anything out.
func (s *supervisor) discardDisk() {
	const shutDown, withoutFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH
	if disk := s.disk.Load(); disk != nil && !s.OnlyChanges && !s.ExitSave.isWanted() {
		_ = unix.IoctlSetPointerInt(int(disk.root.Fd()), shutDown, withoutFlush) // a failure only costs time
	}
}
