//go:build linux

package guest

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxPipeSize is the most that a process can have left unread in a pipe.
	maxPipeSize = 1 << 20
	// A pipe is widened from defaultPipeSize to widePipeSize once its writer has filled it.
	defaultPipeSize = 64 << 10
	widePipeSize    = 256 << 10
)

var relayBuffers = sync.Pool{New: func() any { return new([widePipeSize]byte) }}

// relayOutput copies one output stream of a command, and closes from. It calls delivered once everything written up
// to the command's exit has been copied; [child.Wait] signals that exit with a read deadline. Background processes
// may write more, which is read and dropped so that they neither block nor get SIGPIPE.
func relayOutput(from *os.File, to io.Writer, delivered func()) {
	defer from.Close()
	buf := relayBuffers.Get().(*[widePipeSize]byte)
	_, err := io.CopyBuffer(to, &wideningReader{file: from}, buf[:])
	hasExited := errors.Is(err, os.ErrDeadlineExceeded)
	if hasExited {
		_, _ = io.CopyBuffer(to, io.LimitReader(nonBlockingReader{from}, maxPipeSize), buf[:]) // ends in EAGAIN
	}
	relayBuffers.Put(buf)
	delivered()
	if hasExited {
		_ = from.SetReadDeadline(time.Time{})
		_, _ = io.Copy(io.Discard, struct{ io.Reader }{from})
	}
}

// A wideningReader widens a pipe the first time that it finds the pipe full, which saves context switches.
type wideningReader struct {
	file      *os.File
	isWidened bool
}

func (r *wideningReader) Read(buf []byte) (int, error) {
	n, err := r.file.Read(buf)
	if n >= defaultPipeSize && !r.isWidened {
		r.isWidened = true
		_ = withFD(r.file, widenPipe) // a narrow pipe is only slower
	}
	return n, err
}

func widenPipe(fd int) error {
	size, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0)
	if err != nil || size >= widePipeSize {
		return err
	}
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, widePipeSize)
	return err
}

// A nonBlockingReader reads what a file has buffered, whatever its deadline, and then fails with EAGAIN.
type nonBlockingReader struct{ file *os.File }

func (r nonBlockingReader) Read(buf []byte) (int, error) {
	var n int
	err := withFD(r.file, func(fd int) (err error) {
		for {
			if n, err = unix.Read(fd, buf); !errors.Is(err, unix.EINTR) {
				return err
			}
		}
	})
	if err != nil {
		return 0, err
	}
	if n == 0 {
		return 0, io.EOF
	}
	return n, nil
}
