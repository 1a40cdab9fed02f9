//go:build linux

package supervisor

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// newStream returns the host's end of a new stream, and the files for the guest's standard input and output.
func newStream(usePipes bool) (_ io.ReadWriteCloser, input, output *os.File, err error) {
	if !usePipes {
		ours, theirs, err := socketPair()
		return ours, theirs, theirs, err
	}
	var ours pipePair
	if input, ours.to, err = os.Pipe(); err != nil {
		return nil, nil, nil, err
	}
	if ours.from, output, err = os.Pipe(); err != nil {
		input.Close()
		ours.to.Close()
		return nil, nil, nil, err
	}
	for _, end := range []*os.File{input, output} {
		_, _ = unix.FcntlInt(end.Fd(), unix.F_SETPIPE_SZ, pipeSize) // a failure only costs speed
	}
	return ours, input, output, nil
}

// A pipePair is the host's end of a stream that is made of two pipes.
type pipePair struct{ from, to *os.File }

func (p pipePair) Read(buf []byte) (int, error) { return p.from.Read(buf) }

func (p pipePair) Write(buf []byte) (int, error) { return p.to.Write(buf) }

func (p pipePair) Close() error { return errors.Join(p.from.Close(), p.to.Close()) }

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
