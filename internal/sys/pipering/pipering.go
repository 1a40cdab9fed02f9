//go:build linux

// Package pipering writes to a pipe by lending it the pages of a ring buffer, with vmsplice(2).
//
// For an ordinary write the kernel allocates, charges and frees each page, which costs several times as much as the
// copy. A lent page must stay as it is until it has been read. That is known without asking the reader: the ring is
// larger than the pipe, so whatever lies more than a pipe's capacity behind has left the pipe.
//
// A reader can keep hold of lent pages by splicing them elsewhere, and then sees them change. So each ring is a mapping
// of its own, which never holds anything but bytes that are meant for that reader.
package pipering

import (
	"cmp"
	"errors"
	"net"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// MaxPipeSize is the capacity of the largest pipe that pages are lent to. A larger one gets ordinary writes.
	// It is a stream's window, so that a sender seldom waits for the pipe as well as for credit.
	MaxPipeSize = 1 << 20
	// maxLent is the most that is copied to the ring before the pipe has taken it.
	maxLent  = 256 << 10
	ringSize = MaxPipeSize + maxLent
	// MinLent is the least that is worth lending. A pipe that only carries less never needs a ring.
	MinLent = 32 << 10
)

// A Writer writes to a pipe.
type Writer struct {
	pipe *os.File

	// mu is held for each write, and guards the fields below.
	mu   sync.Mutex
	ring []byte // nil until it is needed
	next int    // where in the ring the next bytes go
	// isRefused is set once the kernel has refused to take pages.
	isRefused bool
}

// NewWriter returns a writer that owns pipe, which must be in non-blocking mode. Any other kind of file gets ordinary
// writes.
func NewWriter(pipe *os.File) *Writer { return &Writer{pipe: pipe} }

// Write implements [io.Writer].
func (w *Writer) Write(p []byte) (int, error) {
	if err := w.WriteParts([][]byte{p}); err != nil {
		return 0, err
	}
	return len(p), nil
}

// WriteParts writes all of parts, and may change the slice.
func (w *Writer) WriteParts(parts [][]byte) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	rest := net.Buffers(parts)
	for size >= MinLent && w.canLendLocked() {
		room := w.ring[w.next:min(w.next+maxLent, ringSize)]
		n, _ := rest.Read(room) // it fails only at the end
		if err := w.lendLocked(room[:n]); err != nil {
			return err
		}
		w.next = (w.next + n) % ringSize
		size -= n
	}
	if size == 0 {
		return nil
	}
	if len(rest) > 1 {
		rest = net.Buffers{slices.Concat(rest...)} // to save system calls
	}
	_, err := w.pipe.Write(rest[0])
	return err
}

// Close closes the pipe, which ends a write that waits. What has been written can still be read.
func (w *Writer) Close() error {
	err := w.pipe.Close()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ring != nil {
		err = errors.Join(err, unix.Munmap(w.ring))
		w.ring = nil
	}
	return err
}

// canLendLocked reports whether the pipe can be lent pages, and makes the ring if need be.
func (w *Writer) canLendLocked() bool {
	if w.isRefused {
		return false
	}
	// This is asked each time, since a process that is restored from memory has another pipe.
	var capacity int
	err := w.whenWritable(func(fd int) (err error) {
		capacity, err = unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
		return err
	})
	if err != nil || capacity > MaxPipeSize {
		return false
	}
	if w.ring == nil {
		w.ring, err = unix.Mmap(-1, 0, ringSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	}
	return err == nil
}

// lendLocked passes all of data, which is in the ring, to the pipe.
func (w *Writer) lendLocked(data []byte) error {
	for len(data) > 0 {
		vector := unix.Iovec{Base: &data[0]}
		vector.SetLen(len(data))
		var n int
		err := w.whenWritable(func(fd int) (err error) {
			n, err = unix.Vmsplice(fd, []unix.Iovec{vector}, unix.SPLICE_F_NONBLOCK)
			return err
		})
		if err != nil {
			// A filter may forbid the call. If the fault is the pipe's, the write reports it.
			w.isRefused = true
			_, err := w.pipe.Write(data)
			return err
		}
		data = data[n:]
	}
	return nil
}

// whenWritable calls try with the pipe's descriptor, and again each time that the pipe has room if try finds it full.
func (w *Writer) whenWritable(try func(fd int) error) error {
	raw, err := w.pipe.SyscallConn()
	if err != nil {
		return err
	}
	waitErr := raw.Write(func(fd uintptr) bool {
		err = try(int(fd))
		for errors.Is(err, unix.EINTR) {
			err = try(int(fd))
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return cmp.Or(waitErr, err)
}
