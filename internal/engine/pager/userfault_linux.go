package pager

import (
	"encoding/binary"
	"errors"
	"os"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are from linux/userfaultfd.h, and are the same on every supported processor.
const (
	ioctlNew        = 0xaa00
	ioctlUnregister = 0x8010aa01
	ioctlWake       = 0x8010aa02
	ioctlCopy       = 0xc028aa03
	ioctlZero       = 0xc020aa04

	eventSize   = 32
	eventFault  = 0x12
	eventRemove = 0x15
)

// pageSize is that of the host, in which userfaultfd counts.
var pageSize = uint64(os.Getpagesize())

// TryDevice checks that the device at path, which is a /dev/userfaultfd, gives out userfaultfds.
func TryDevice(path string) error {
	device, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer device.Close()
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), ioctlNew, unix.O_CLOEXEC)
	if errno != 0 {
		return &os.PathError{Op: "ioctl", Path: path, Err: errno}
	}
	return unix.Close(int(fd))
}

// A userfault is the descriptor of a userfaultfd. Its addresses are the monitor's.
//
// Its methods that install pages fail with EAGAIN from when the monitor starts to remove any until that event has been
// read. So no page can arrive after its removal unnoticed.
type userfault int

// An event is a fault at start, or the removal of the memory from start to end.
type event struct {
	kind       byte
	start, end uint64
}

// events returns some of the pending events, and waits up to timeout for one.
func (u userfault) events(timeout time.Duration) ([]event, error) {
	polled := []unix.PollFd{{Fd: int32(u), Events: unix.POLLIN}}
	if ready, err := unix.Poll(polled, int(timeout.Milliseconds())); ready <= 0 {
		return nil, ignoreRetry(err)
	}
	if polled[0].Revents != unix.POLLIN {
		return nil, errors.New("the monitor has made its userfaultfd block")
	}
	var buffer [64 * eventSize]byte
	n, err := unix.Read(int(u), buffer[:])
	if err != nil {
		return nil, ignoreRetry(err)
	}
	events := make([]event, n/eventSize)
	for i := range events {
		message := buffer[i*eventSize:]
		e := event{message[0], binary.NativeEndian.Uint64(message[8:]), binary.NativeEndian.Uint64(message[16:])}
		if e.kind == eventFault { // it has flags, and then the address
			e.start = e.end
		}
		events[i] = e
	}
	return events, nil
}

// ignoreRetry returns nil for the errors that only say to try again.
func ignoreRetry(err error) error {
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
		return nil
	}
	return err
}

// install copies pages to address, and wakes those who wait for them. It returns how many bytes it installed.
func (u userfault) install(address uint64, pages []byte) (uint64, error) {
	var pinner runtime.Pinner // the kernel gets the address as a number
	pinner.Pin(&pages[0])
	defer pinner.Unpin()
	args := [5]uint64{address, uint64(uintptr(unsafe.Pointer(&pages[0]))), uint64(len(pages))}
	err := u.ioctl(ioctlCopy, &args)
	return uint64(max(0, int64(args[4]))), err
}

// zeroIfAbsent installs a page of zeros at address unless a page is there, and wakes those who wait for it.
func (u userfault) zeroIfAbsent(address uint64) error {
	err := u.ioctl(ioctlZero, &[5]uint64{address, pageSize})
	if errors.Is(err, unix.EEXIST) {
		return u.ioctl(ioctlWake, &[5]uint64{address, pageSize})
	}
	return err
}

// unregister makes a range ordinary memory, whose absent pages read as zeros.
func (u userfault) unregister(address, size uint64) error {
	return u.ioctl(ioctlUnregister, &[5]uint64{address, size})
}

// ioctl makes a request. The argument of each is a struct of at most five words.
func (u userfault) ioctl(request uintptr, args *[5]uint64) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(u), request, uintptr(unsafe.Pointer(args))); errno != 0 {
		return os.NewSyscallError("userfaultfd", errno)
	}
	return nil
}
