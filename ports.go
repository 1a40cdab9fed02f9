package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/provider"
)

func (b *box) Dial(ctx context.Context, port int) (net.Conn, error) {
	defer b.use()()
	receipt, err := b.passPort(ctx, "", port)
	if err != nil {
		return nil, err
	}
	conn, err := b.dial(ctx, port)
	if err != nil {
		return nil, receipt.ends(err)
	}
	return guestConn{conn, receipt}, nil
}

func (b *box) passPort(ctx context.Context, op string, port int) (*receipt, error) {
	if port < 1 || port > 65535 {
		return nil, invalid("port", fmt.Errorf("%d is not between 1 and 65535", port))
	}
	if err := cmp.Or(b.require(provider.Ports), b.takesWork()); err != nil {
		return nil, err
	}
	return b.pass(ctx, audit.Action{Kind: audit.Port, Op: op, Port: port})
}

func (b *box) dial(ctx context.Context, port int) (net.Conn, error) {
	if err := b.takesWork(); err != nil {
		return nil, err
	}
	dialer, ok := b.instance.(provider.Dialer)
	if !ok {
		return nil, fmt.Errorf("%s declares ports but cannot dial: %w", b.info.Provider, errors.ErrUnsupported)
	}
	conn, err := dialer.Dial(ctx, port)
	if err != nil {
		return nil, fmt.Errorf("dial guest port %d: %w", port, b.explain(err))
	}
	return conn, nil
}

// A guestConn counts its traffic as use, so that one which is merely open does not keep a sandbox.
type guestConn struct {
	net.Conn
	receipt *receipt
}

func (c guestConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.receipt.box.touch()
		c.receipt.sent.Add(int64(n))
	}
	return n, err
}

func (c guestConn) Write(p []byte) (int, error) {
	c.receipt.box.touch()
	n, err := c.Conn.Write(p)
	c.receipt.received.Add(int64(n))
	return n, err
}

func (c guestConn) Close() error {
	defer c.receipt.done(audit.Outcome{}, nil)
	return c.Conn.Close()
}

// CloseWrite is as on a [net.TCPConn].
func (c guestConn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}

func (b *box) WaitForPort(ctx context.Context, port int) error {
	defer b.use()()
	receipt, err := b.passPort(ctx, "wait", port)
	if err != nil {
		return err
	}
	return receipt.ends(b.awaitPort(ctx, port))
}

func (b *box) awaitPort(ctx context.Context, port int) error {
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		conn, err := b.dial(ctx, port)
		if err == nil {
			return conn.Close()
		}
		if !errors.Is(err, syscall.ECONNREFUSED) {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return fmt.Errorf("nothing listens on guest port %d: %w", port, ctx.Err())
		}
	}
}
