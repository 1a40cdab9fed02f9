//go:build linux

package supervisor

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/pipering"
)

// newStream returns the host's end of a new stream, and the files for the guest's standard input and output.
func newStream(usePipes bool) (_ io.ReadWriteCloser, input, output *os.File, err error) {
	if !usePipes {
		ours, theirs, err := socketPair()
		return ours, theirs, theirs, err
	}
	input, to, err := os.Pipe()
	if err != nil {
		return nil, nil, nil, err
	}
	from, output, err := os.Pipe()
	if err != nil {
		input.Close()
		to.Close()
		return nil, nil, nil, err
	}
	for _, end := range []*os.File{input, output} {
		_, _ = unix.FcntlInt(end.Fd(), unix.F_SETPIPE_SZ, pipeSize) // a failure only costs speed
	}
	return newPipePair(from, to), input, output, nil
}

// A pipePair is the host's end of a stream that is made of two pipes.
type pipePair struct {
	from, to *os.File
	writer   *pipering.Writer // writes to to, and closes it
}

func newPipePair(from, to *os.File) pipePair { return pipePair{from, to, pipering.NewWriter(to)} }

func (p pipePair) Read(buf []byte) (int, error) { return p.from.Read(buf) }

func (p pipePair) Write(buf []byte) (int, error) { return p.writer.Write(buf) }

func (p pipePair) Close() error { return errors.Join(p.from.Close(), p.writer.Close()) }

// socketPair returns two connected sockets: a non-blocking one for this process, and a blocking one for a child.
func socketPair() (ours, theirs *os.File, _ error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	for _, fd := range fds {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer) // a failure only costs speed
	}
	if err := unix.SetNonblock(fds[0], true); err != nil {
		unix.Close(fds[0])
		unix.Close(fds[1])
		return nil, nil, err
	}
	return os.NewFile(uintptr(fds[0]), "sandbox"), os.NewFile(uintptr(fds[1]), "host"), nil
}
