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

// diskOptions give freed blocks back to the host, and stop the filesystem at a write that the host refuses.
// Otherwise the guest would go on, and read zeros there. Older kernels heed data_err only with nodioread_nolock.
const diskOptions = "noinit_itable,discard,errors=remount-ro,data_err=abort,nodioread_nolock"

// failedFile is in a plan's Work once a write to the disk is known to have failed.
const failedFile = "disk-failed"

var (
	errDiskFailed = errors.New("the host's disk was full or failed, and refused some of the guest's latest writes")
	errDiskTorn   = errors.New("the host stopped while the guest's disk, which has no journal, was in use")
)

// A mountedDisk is the plan's Disk.
type mountedDisk struct {
	// root is open from the mount on, so that a sync through it reports every failed write.
	root *os.File
	// hadFailed says that a write failed under an earlier supervisor.
	hadFailed bool
}

func (s *stage) mountDisk(target string) error {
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
	after, err := readSuperblock(device) // the mount has moved an aborted journal's error into it
	s.disk.Store(&mountedDisk{root: root, hadFailed: after.hasErrors || s.isMarkedFailed()})
	return err
}

// A superblock is what an ext4 filesystem says of its own health.
type superblock struct{ hasJournal, isClean, hasErrors bool }

func readSuperblock(device *os.File) (superblock, error) {
	const start, stateAt, featuresAt = 1024, 0x3a, 0x5c
	const stateClean, stateErrors, featureJournal = 1, 2, 4
	block := make([]byte, 1024)
	if _, err := device.ReadAt(block, start); err != nil {
		return superblock{}, err
	}
	state, features := binary.LittleEndian.Uint16(block[stateAt:]), binary.LittleEndian.Uint32(block[featuresAt:])
	return superblock{features&featureJournal != 0, state&stateClean != 0, state&stateErrors != 0}, nil
}

func (s *stage) isMarkedFailed() bool {
	_, err := os.Stat(filepath.Join(s.Work, failedFile))
	return err == nil
}

// syncDisk fails if what was just read from the disk may differ from what the guest wrote.
func (s *stage) syncDisk() error {
	disk := s.disk.Load()
	if disk == nil || s.OnlyChanges {
		return nil
	}
	// The sync of a directory waits for the journal, and fails if that has been aborted.
	if err := errors.Join(unix.Syncfs(int(disk.root.Fd())), disk.root.Sync()); err != nil {
		s.hasDiskFailed.Store(true)
		// A salvage must know too. If the host has no room even for this, the journal has been aborted, and says so.
		_ = os.WriteFile(filepath.Join(s.Work, failedFile), nil, 0o600)
	}
	if s.hasDiskFailed.Load() { // the kernel reports a failure once only
		return errDiskFailed
	}
	return nil
}

// discardDisk saves the unmount from writing out what is about to be deleted.
func (s *stage) discardDisk() {
	const shutDown, withoutFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH
	if disk := s.disk.Load(); disk != nil && !s.OnlyChanges && !s.Will.applies() {
		_ = unix.IoctlSetPointerInt(int(disk.root.Fd()), shutDown, withoutFlush) // it is only quicker
	}
}

// attachLoop returns a device that detaches itself when its last user has gone.
func attachLoop(path string) (*os.File, error) {
	backing, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer backing.Close()
	// The device keeps the lock, so this waits until an earlier one has been written out.
	if err := unix.Flock(int(backing.Fd()), unix.LOCK_EX); err != nil {
		return nil, err
	}
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer control.Close()

	config := &unix.LoopConfig{Fd: uint32(backing.Fd()), Size: 4096}
	config.Info.Flags = unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO
	for range 1000 {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, err
		}
		device, err := openLoop(number)
		if err == nil {
			if err = unix.IoctlLoopConfigure(int(device.Fd()), config); err == nil {
				return device, nil
			}
			device.Close()
		}
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) { // another process was first
			return nil, err
		}
	}
	return nil, unix.EBUSY
}

// openLoop makes its own node, since in a container /dev does not gain new ones.
func openLoop(number int) (*os.File, error) {
	name := fmt.Sprint("loop", number)
	text, err := os.ReadFile("/sys/block/" + name + "/dev")
	if err != nil {
		return nil, err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(string(text), "%d:%d", &major, &minor); err != nil {
		return nil, err
	}
	if err := unix.Mknod(name, unix.S_IFBLK|0o600, int(unix.Mkdev(major, minor))); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, err
	}
	return os.OpenFile(name, os.O_RDWR, 0)
}
