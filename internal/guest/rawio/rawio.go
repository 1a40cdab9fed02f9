//go:build linux

// Package rawio reads and writes a non-blocking file without telling Go's scheduler of each system call.
//
// The scheduler must expect any call to block. So it wakes a monitor thread, which polls, and which hands the processor
// to another thread if the call takes 20 µs. A large copy takes that long, and under gVisor so does almost any call,
// each of the scheduler's own included. Calls that cannot block need none of that.
package rawio

import (
	"io"
	"os"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxParts is the kernel's IOV_MAX. A packet has more if it joins many small writes.
const maxParts = 1024

// maxStreak is how many reads in a row may find data before the monitor is woken. Without the monitor, a reader that
// never has to wait would never be preempted.
const maxStreak = 256

// wakeMonitor makes an ordinary system call, which has that effect.
func wakeMonitor() { _, _, _ = unix.Syscall(unix.SYS_GETPID, 0, 0, 0) }

// A File is an [os.File] in non-blocking mode. The original keeps its deadlines, and closing it ends a call that waits.
//
// Its calls hold up the garbage collector, so it is not for a file that the workload has too.
type File struct {
	raw syscall.RawConn
	// streak counts the reads since one had to wait. The runtime lets only one read of a file run at a time.
	streak int

	// writeMu guards vectors, which each write reuses.
	writeMu sync.Mutex
	vectors []unix.Iovec
}

// New returns the File for file, which must be in non-blocking mode.
func New(file *os.File) (*File, error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, err
	}
	return &File{raw: raw}, nil
}

// Read implements [io.Reader].
func (f *File) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	var n int
	var errno unix.Errno
	err := f.raw.Read(func(fd uintptr) bool {
		if f.streak++; f.streak%maxStreak == 0 {
			wakeMonitor()
		}
		n, errno = call(unix.SYS_READ, fd, unsafe.Pointer(&p[0]), len(p))
		if errno == unix.EAGAIN {
			f.streak = 0
		}
		return errno != unix.EAGAIN
	})
	switch {
	case err != nil:
		return 0, err
	case errno != 0:
		return 0, os.NewSyscallError("read", errno)
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

// Write implements [io.Writer].
func (f *File) Write(p []byte) (int, error) {
	if err := f.WriteParts([][]byte{p}); err != nil {
		return 0, err
	}
	return len(p), nil
}

// WriteParts writes all of parts, and may change the slice. To a device for packets, they are one packet.
func (f *File) WriteParts(parts [][]byte) error {
	if len(parts) > maxParts {
		parts = [][]byte{slices.Concat(parts...)}
	}
	f.writeMu.Lock()
	defer f.writeMu.Unlock()
	for parts = skip(parts, 0); len(parts) > 0; {
		n, err := f.writeOnceLocked(parts)
		if err != nil {
			return err
		}
		parts = skip(parts, n)
	}
	return nil
}

// writeOnceLocked waits until the file has room, and writes as much of parts as one call takes.
func (f *File) writeOnceLocked(parts [][]byte) (int, error) {
	f.vectors = f.vectors[:0]
	for _, part := range parts {
		if len(part) > 0 {
			vector := unix.Iovec{Base: &part[0]}
			vector.SetLen(len(part))
			f.vectors = append(f.vectors, vector)
		}
	}
	defer clear(f.vectors) // or the caller's buffers would be kept alive

	var n int
	var errno unix.Errno
	err := f.raw.Write(func(fd uintptr) bool {
		n, errno = call(unix.SYS_WRITEV, fd, unsafe.Pointer(&f.vectors[0]), len(f.vectors))
		return errno != unix.EAGAIN
	})
	if err == nil && errno != 0 {
		err = os.NewSyscallError("writev", errno)
	}
	return n, err
}

// skip returns parts without their first n bytes, and without empty parts at the start.
func skip(parts [][]byte, n int) [][]byte {
	for len(parts) > 0 && n >= len(parts[0]) {
		n -= len(parts[0])
		parts = parts[1:]
	}
	if len(parts) > 0 {
		parts[0] = parts[0][n:]
	}
	return parts
}

// call makes a system call that takes an array, and repeats it if a signal interrupts it.
func call(number, fd uintptr, array unsafe.Pointer, length int) (int, unix.Errno) {
	for {
		n, _, errno := unix.RawSyscall(number, fd, uintptr(array), uintptr(length))
		if errno == 0 {
			return int(n), 0
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}
