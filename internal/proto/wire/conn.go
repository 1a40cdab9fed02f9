package wire

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

// linger is how long the data that was written before a connection closed may take to be delivered.
const linger = 30 * time.Second

// A HalfCloser is a connection whose two directions can end separately.
type HalfCloser interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Dial connects to a port on the guest's loopback interface.
func (c *Client) Dial(ctx context.Context, port int) (net.Conn, error) {
	call, err := c.ask(ctx, request{Op: opDial, Port: port}, &none{})
	if err != nil {
		return nil, err
	}
	return &conn{call: call, port: port}, nil
}

// serveDial connects to a port in the guest, and relays between that connection and the call.
func serveDial(ctx context.Context, c *call, guest Workload, port int) error {
	local, err := guest.Dial(ctx, port)
	if err != nil {
		return err
	}
	defer local.Close()
	if err := c.sendValue(ctx, none{}); err != nil {
		return err
	}
	// What the host wrote before it closed is still delivered, as over TCP.
	delivered := make(chan struct{})
	go func() {
		defer close(delivered)
		if _, err := io.Copy(local, &dataReader{ctx: context.WithoutCancel(ctx), call: c}); err == nil {
			_ = local.CloseWrite() // a dead peer shows in the other direction
			<-ctx.Done()
		}
		if ctx.Err() != nil {
			local.Close()
		}
	}()
	if err := c.sendAll(ctx, local); err != nil && ctx.Err() == nil {
		return err
	}
	return awaitDelivery(ctx, delivered)
}

// awaitDelivery waits until the guest has read what the host sent, but no longer than linger after ctx has ended.
func awaitDelivery(ctx context.Context, delivered <-chan struct{}) error {
	select {
	case <-delivered:
		return nil
	case <-ctx.Done():
	}
	select {
	case <-delivered:
		return nil
	case <-time.After(linger):
		return ctx.Err()
	}
}

// A conn is a call as a [net.Conn].
type conn struct {
	call *call
	port int

	// readMu is held for each Read, and guards rest, which is the unread part of the last message.
	readMu sync.Mutex
	rest   []byte
	// writeMu is held for each Write, so that the messages of two writes do not mix.
	writeMu sync.Mutex

	readDeadline, writeDeadline deadline
}

func (c *conn) Read(p []byte) (n int, err error) {
	c.readMu.Lock()
	defer c.readMu.Unlock()
	ctx := c.readDeadline.context()
	if err := ctx.Err(); err != nil {
		return 0, c.wrap("read", err)
	}
	// Like a socket, it gives all that has come, so that the caller can pass that on in one write.
	for {
		if len(c.rest) == 0 {
			c.rest, err = c.call.recvData(ctx)
			if err != nil && n > 0 {
				return n, nil // the next call meets it again
			}
			if err != nil {
				return 0, c.wrap("read", err)
			}
		}
		copied := copy(p[n:], c.rest)
		c.rest = c.rest[copied:]
		n += copied
		if n == len(p) || !c.call.HasNext(kindData) {
			return n, nil
		}
	}
}

func (c *conn) Write(p []byte) (int, error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	n, err := dataWriter{c.writeDeadline.context(), c.call}.Write(p)
	return n, c.wrap("write", err)
}

// wrap gives err the form that a [net.TCPConn] would give it.
func (c *conn) wrap(op string, err error) error {
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	if errors.Is(err, context.Canceled) {
		err = os.ErrDeadlineExceeded
	}
	return &net.OpError{Op: op, Net: "tcp", Addr: c.RemoteAddr(), Err: err}
}

// CloseWrite ends the sending direction, as it does on a [net.TCPConn].
func (c *conn) CloseWrite() error {
	c.call.CloseSend()
	return nil
}

func (c *conn) Close() error {
	c.call.Close()
	return c.SetDeadline(time.Time{})
}

func (c *conn) LocalAddr() net.Addr  { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)} }
func (c *conn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: c.port} }

func (c *conn) SetDeadline(t time.Time) error {
	c.readDeadline.set(t)
	c.writeDeadline.set(t)
	return nil
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.readDeadline.set(t)
	return nil
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	c.writeDeadline.set(t)
	return nil
}

// A deadline is a context that is cancelled at a time which may yet be moved.
type deadline struct {
	// mu guards all the fields below.
	mu     sync.Mutex
	ctx    context.Context
	cancel context.CancelFunc
	timer  *time.Timer
}

// context returns a context that ends when the deadline passes.
func (d *deadline) context() context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ctx == nil {
		d.ctx, d.cancel = context.WithCancel(context.Background())
	}
	return d.ctx
}

// set moves the deadline to t, for operations in progress too. The zero time means no deadline.
func (d *deadline) set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	fired := d.timer != nil && !d.timer.Stop()
	d.timer = nil
	if fired || d.ctx == nil || d.ctx.Err() != nil {
		d.ctx, d.cancel = context.WithCancel(context.Background())
	}
	if t.IsZero() {
		return
	}
	if wait := time.Until(t); wait > 0 {
		d.timer = time.AfterFunc(wait, d.cancel)
	} else {
		d.cancel()
	}
}
