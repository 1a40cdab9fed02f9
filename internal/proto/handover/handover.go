// Package handover carries one byte stream over a series of connections, with
// nothing lost between them. A snapshot of a virtual machine resets its vsock.
// The guest in such a snapshot may be of any earlier release, so the framing never changes.
package handover

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
)

// Each write has its length before it. A length of zero is the last on a connection.
var last = make([]byte, 4)

// A Conn has one reader. The host's end pauses, and the guest's end follows.
type Conn struct {
	// next yields the connection that follows a pause.
	next func() (io.ReadWriteCloser, error)

	r    *bufio.Reader
	left uint32

	writing sync.Mutex // held for all of a pause
	frame   []byte

	mu      sync.Mutex
	conn    io.ReadWriteCloser
	pause   *pause
	closed  chan struct{}
	closing sync.Once
}

type pause struct {
	drained chan struct{}
	resumed chan io.ReadWriteCloser
}

// Follow returns the guest's end. It calls accept after each pause.
func Follow(conn io.ReadWriteCloser, accept func() (io.ReadWriteCloser, error)) *Conn {
	c := Lead(conn)
	c.next = func() (io.ReadWriteCloser, error) {
		if _, err := c.conn.Write(last); err != nil {
			return nil, err
		}
		c.conn.Close()
		return accept()
	}
	return c
}

// Lead returns the host's end.
func Lead(conn io.ReadWriteCloser) *Conn {
	return &Conn{conn: conn, r: bufio.NewReader(conn), closed: make(chan struct{})}
}

func (c *Conn) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	c.writing.Lock()
	defer c.writing.Unlock()
	c.frame = append(binary.BigEndian.AppendUint32(c.frame[:0], uint32(len(p))), p...)
	n, err := c.conn.Write(c.frame)
	return max(0, n-len(last)), err
}

func (c *Conn) Read(p []byte) (int, error) {
	for c.left == 0 {
		var length [4]byte
		if _, err := io.ReadFull(c.r, length[:]); err != nil {
			return 0, err
		}
		if c.left = binary.BigEndian.Uint32(length[:]); c.left == 0 {
			if err := c.change(); err != nil {
				return 0, err
			}
		}
	}
	n, err := c.r.Read(p[:min(int64(len(p)), int64(c.left))])
	c.left -= uint32(n)
	return n, err
}

func (c *Conn) change() error {
	if c.next != nil {
		c.writing.Lock()
		defer c.writing.Unlock()
		conn, err := c.next()
		if err == nil {
			c.use(conn)
			c.r.Reset(conn)
		}
		return err
	}
	c.mu.Lock()
	p := c.pause
	c.pause = nil
	c.mu.Unlock()
	if p == nil {
		return errors.New("the guest ended its connection unasked")
	}
	close(p.drained)
	select {
	case conn := <-p.resumed:
		c.r.Reset(conn)
		return nil
	case <-c.closed:
		return net.ErrClosed
	}
}

func (c *Conn) use(conn io.ReadWriteCloser) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conn.Close()
	select {
	case <-c.closed:
		conn.Close()
	default:
		c.conn = conn
	}
}

// Pause calls redial once nothing is in flight, and goes on over the connection
// that it returns. If ctx ends before that call, or redial fails, c is closed.
func (c *Conn) Pause(ctx context.Context, redial func() (io.ReadWriteCloser, error)) error {
	stop := context.AfterFunc(ctx, func() { c.Close() })
	c.writing.Lock()
	defer c.writing.Unlock()
	p := &pause{make(chan struct{}), make(chan io.ReadWriteCloser, 1)}
	c.mu.Lock()
	c.pause = p
	c.mu.Unlock()
	if _, err := c.conn.Write(last); err != nil {
		c.Close()
	}
	select {
	case <-p.drained:
		stop()
	case <-c.closed:
		stop()
		return errors.Join(errors.New("the guest did not let go of its connection"), ctx.Err())
	}
	conn, err := redial()
	if err != nil {
		c.Close()
		return err
	}
	c.use(conn)
	p.resumed <- conn
	return nil
}

// Close ends the stream, in a pause too.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closing.Do(func() { close(c.closed) })
	return c.conn.Close()
}
