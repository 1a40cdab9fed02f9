package egress

import (
	"net"
	"time"

	"github.com/sandbox/sandbox/internal/sys/relay"
)

// A lazyConn accepts the guest's connection when it is first used. So a handler that fails before then has refused the
// connection, which is how a client learns that a service is not up yet. The function's result must not change.
type lazyConn func() (*peekConn, error)

// with calls use with the connection, unless that cannot be accepted.
func (c lazyConn) with(use func(net.Conn) error) error {
	conn, err := c()
	if err != nil {
		return err
	}
	return use(conn)
}

func (c lazyConn) Read(p []byte) (int, error) {
	conn, err := c()
	if err != nil {
		return 0, err
	}
	return conn.Read(p)
}

func (c lazyConn) Write(p []byte) (int, error) {
	conn, err := c()
	if err != nil {
		return 0, err
	}
	return conn.Write(p)
}

func (c lazyConn) Close() error { return c.with(net.Conn.Close) }

func (c lazyConn) CloseWrite() error {
	return c.with(func(conn net.Conn) error { return relay.CloseWrite(conn) })
}

func (c lazyConn) SetDeadline(t time.Time) error {
	return c.with(func(conn net.Conn) error { return conn.SetDeadline(t) })
}

func (c lazyConn) SetReadDeadline(t time.Time) error {
	return c.with(func(conn net.Conn) error { return conn.SetReadDeadline(t) })
}

func (c lazyConn) SetWriteDeadline(t time.Time) error {
	return c.with(func(conn net.Conn) error { return conn.SetWriteDeadline(t) })
}

// A guest's connection has no address that means anything on the host.
func (lazyConn) LocalAddr() net.Addr  { return &net.TCPAddr{IP: net.IPv4zero} }
func (lazyConn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4zero} }
