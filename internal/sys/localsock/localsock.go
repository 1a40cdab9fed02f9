// Package localsock makes Unix sockets in private directories, through which the processes of one user talk.
package localsock

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
)

// Listen listens at path, in place of any socket that is there. Closing the listener leaves the file.
func Listen(network, path string) (*net.UnixListener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	short, release, err := shorten(path)
	if err != nil {
		return nil, err
	}
	defer release()
	listener, err := net.ListenUnix(network, &net.UnixAddr{Name: short})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false) // short no longer leads to the file
	return listener, nil
}

// Accept returns the next connection from a process of this user, and closes any other.
func Accept(listener *net.UnixListener) (*net.UnixConn, error) {
	for {
		conn, err := listener.AcceptUnix()
		if err != nil || isSameUser(conn) {
			return conn, err
		}
		conn.Close()
	}
}

// Dial connects to the stream socket at path.
func Dial(ctx context.Context, path string) (*net.UnixConn, error) {
	short, release, err := shorten(path)
	if err != nil {
		return nil, err
	}
	defer release()
	return new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Name: short, Net: "unix"})
}
