//go:build linux

package vmboot

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/proto/handover"
)

// An acceptFunc waits for the host to connect.
type acceptFunc func() (io.ReadWriter, error)

// successorTimeout is how long a guest that outlives its host waits for the next. The supervisor stands in at once, so
// a longer silence means that the machine is to end.
const successorTimeout = 30 * time.Second

// orGiveUp is like accept, but fails after successorTimeout.
func (accept acceptFunc) orGiveUp() (io.ReadWriter, error) {
	type result struct {
		conn io.ReadWriter
		err  error
	}
	accepted := make(chan result, 1)
	go func() {
		conn, err := accept()
		accepted <- result{conn, err}
	}()
	select {
	case r := <-accepted:
		return r.conn, r.err
	case <-time.After(successorTimeout):
		return nil, errors.New("no host has taken the place of the last")
	}
}

// listen opens the channel to the host: the serial port at serialPort if that is set, or else a vsock listener.
func listen(serialPort string) (acceptFunc, error) {
	if serialPort != "" {
		port, err := awaitDevice(serialPort, os.O_RDWR, "virtio_console")
		if err != nil {
			return nil, err
		}
		return func() (io.ReadWriter, error) { return port, nil }, nil
	}
	listener, err := listenVsock()
	if err != nil {
		return nil, lacksDriver("vmw_vsock_virtio_transport", err)
	}
	accept := func() (io.ReadWriteCloser, error) { return acceptHost(listener) }
	var last *handover.Conn
	return func() (io.ReadWriter, error) {
		if last != nil {
			last.Close()
		}
		conn, err := accept()
		if err != nil {
			return nil, err
		}
		last = handover.Follow(conn, accept)
		return last, nil
	}, nil
}

func listenVsock() (int, error) {
	listener, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	if err := unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: bootconfig.Port}); err != nil {
		return 0, err
	}
	return listener, unix.Listen(listener, 1)
}

// acceptHost returns the next vsock connection from the host. It closes any that the workload makes.
func acceptHost(listener int) (io.ReadWriteCloser, error) {
	for {
		conn, from, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNABORTED) {
			continue
		}
		if err != nil {
			return nil, err
		}
		if peer, ok := from.(*unix.SockaddrVM); ok && peer.CID == unix.VMADDR_CID_HOST {
			return os.NewFile(uintptr(conn), "host"), nil
		}
		unix.Close(conn)
	}
}
