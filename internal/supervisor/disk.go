//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

func (s *stage) mountDisk(target string) error {
	device, err := attachLoop(s.Disk)
	if err != nil {
		return fmt.Errorf("attach a loop device: %w", err)
	}
	defer device.Close()
	if err := os.Mkdir(target, 0o755); err != nil {
		return err
	}
	if err := mount(device.Name(), target, "ext4", unix.MS_NODEV|unix.MS_NOATIME, "noinit_itable,nobarrier"); err != nil {
		return err
	}
	root, err := os.Open(target)
	s.disk.Store(root)
	return err
}

// discardDisk saves the unmount from writing out what is about to be deleted.
func (s *stage) discardDisk() {
	const shutDown, withoutFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH
	if root := s.disk.Load(); root != nil && !s.OnlyChanges && !s.Will.applies() {
		_ = unix.IoctlSetPointerInt(int(root.Fd()), shutDown, withoutFlush) // it is only quicker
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
