//go:build linux

// Package pipering writes to a pipe by lending it the pages of a ring buffer, with vmsplice(2).
//
// For an ordinary write the kernel allocates, charges and frees each page, which costs several times as much as the
// copy. A lent page must stay as it is until it has been read. That is known without asking the reader: the ring is
// twice as large as the pipe, so whatever lies half a ring behind has left the pipe.
//
// A reader can keep hold of lent pages by splicing them elsewhere, and then sees them change. So each ring is a mapping
// of its own, which never holds anything but bytes that are meant for that reader.
package pipering

import (
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// MaxPipeSize is the capacity of the largest pipe that pages are lent to. A larger one gets ordinary writes.
	MaxPipeSize = 256 << 10
	ringSize    = 2 * MaxPipeSize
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
	// cannotLend is set once the kernel has refused to take pages.
	cannotLend bool
}

// NewWriter returns a writer that owns pipe, which must be in non-blocking mode. Any other kind of file gets ordinary
// writes.
func NewWriter(pipe *os.File) *Writer { return &Writer{pipe: pipe} }

// Write implements [io.Writer].
func (w *Writer) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		n, err = w.write([][]byte{p[written:]}, true)
		written += n
	}
	return written, err
}

// TryWrite writes some of parts, in order, without waiting. It writes nothing to a pipe that is full.
func (w *Writer) TryWrite(parts [][]byte) (int, error) { return w.write(parts, false) }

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

// write writes some of parts.
func (w *Writer) write(parts [][]byte, mayWait bool) (n int, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	raw, err := w.pipe.SyscallConn()
	if err != nil {
		return 0, err
	}
	waitErr := raw.Write(func(fd uintptr) bool {
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			n, err = w.writeOnceLocked(int(fd), parts)
		}
		return !mayWait || !errors.Is(err, unix.EAGAIN)
	})
	switch {
	case waitErr != nil:
		return 0, waitErr
	case errors.Is(err, unix.EAGAIN):
		return 0, nil
	case err != nil:
		return 0, &os.PathError{Op: "write", Path: w.pipe.Name(), Err: err}
	}
	return n, nil
}

// writeOnceLocked makes one attempt, with lent pages if it can.
func (w *Writer) writeOnceLocked(fd int, parts [][]byte) (int, error) {
	room := w.roomLocked(fd, parts)
	if len(room) == 0 {
		return unix.Writev(fd, parts)
	}
	filled := 0
	for _, part := range parts {
		filled += copy(room[filled:], part)
	}
	vector := unix.Iovec{Base: &room[0]}
	vector.SetLen(filled)
	n, err := unix.Vmsplice(fd, []unix.Iovec{vector}, unix.SPLICE_F_NONBLOCK)
	switch {
	case err == nil:
		w.next = (w.next + n) % ringSize
	case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR):
		w.cannotLend = true
		return unix.Writev(fd, parts)
	}
	return n, err
}

// roomLocked returns the part of the ring to copy parts into, or nothing if they are to be written as they are.
func (w *Writer) roomLocked(fd int, parts [][]byte) []byte {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	if size < MinLent || w.cannotLend {
		return nil
	}
	// This is asked each time, since a process that is restored from memory has another pipe.
	capacity, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
	if err != nil || capacity > MaxPipeSize {
		return nil
	}
	if w.ring == nil {
		w.ring, err = unix.Mmap(-1, 0, ringSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return nil
		}
	}
	return w.ring[w.next:min(w.next+capacity, ringSize)]
}
