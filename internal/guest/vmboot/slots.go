//go:build linux

package vmboot

import (
	"errors"
	"io"
	"os"
	"strconv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
)

// A place says where a read-only disk is. partition counts from 1, and is zero for a disk that has a device to itself.
type place struct{ device, partition int }

// placeOf returns the place of the disk with the given index.
func (l *layers) placeOf(index int) place {
	last := len(l.cfg.LayersPerDisk) + l.cfg.Slots
	if l.cfg.Slots == 0 || index < last {
		return place{device: index}
	}
	return place{device: last, partition: 1 + index - last}
}

func (p place) path() string {
	if p.partition == 0 {
		return devicePath(p.device)
	}
	return devicePath(p.device) + strconv.Itoa(p.partition)
}

// start returns where on its device the disk begins.
func (p place) start() int64 { return int64(max(0, p.partition-1)) * bootconfig.PartSize }

// awaitContents waits for the driver to notice that the host has filled the place.
func (p place) awaitContents() error {
	device, err := awaitDevice(devicePath(p.device), os.O_RDONLY, "virtio_blk")
	if err != nil {
		return err
	}
	defer device.Close()
	for deadline := time.Now().Add(deviceTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if size, err := device.Seek(0, io.SeekEnd); err != nil || size > p.start()+bootconfig.EmptySlot {
			return err
		}
	}
	return errors.New("the mount's disk did not arrive")
}

// addPartition tells the kernel of the place's partition, if it has one. The device has no table of them.
func (p place) addPartition() error {
	if p.partition == 0 {
		return nil
	}
	device, err := awaitDevice(devicePath(p.device), os.O_RDONLY, "virtio_blk")
	if err != nil {
		return err
	}
	defer device.Close()
	size, err := device.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	partition := &unix.BlkpgPartition{
		Pno: int32(p.partition), Start: p.start(), Length: min(size-p.start(), bootconfig.PartSize),
	}
	_ = changePartition(device, unix.BLKPG_DEL_PARTITION, partition) // a mount that failed may have left it
	return changePartition(device, unix.BLKPG_ADD_PARTITION, partition)
}

func changePartition(device *os.File, operation int32, partition *unix.BlkpgPartition) error {
	arg := unix.BlkpgIoctlArg{
		Op: operation, Datalen: int32(unsafe.Sizeof(*partition)), Data: (*byte)(unsafe.Pointer(partition)),
	}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), unix.BLKPG, uintptr(unsafe.Pointer(&arg))); errno != 0 {
		return os.NewSyscallError("change a partition", errno)
	}
	return nil
}
