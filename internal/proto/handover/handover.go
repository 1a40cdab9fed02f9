// Package handover carries one byte stream over a series of connections, and loses nothing between them. It exists
// because a snapshot of a virtual machine resets the machine's vsock connections.
//
// Each write is a frame: a length of four bytes, and then the data. To pause, the host sends an end marker, and the
// guest answers with its own. Nothing is in flight then, so the connection can be dropped and replaced. The guest in a
// snapshot may be of any earlier release, so the framing must never change.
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

const headerSize = 4

// endMarker is a frame of length zero. It is the last frame that each end sends on a connection.
var endMarker = make([]byte, headerSize)

// A Conn is one end of the stream. It allows one reader at a time.
type Conn struct {
	// accept waits for the host's next connection. It is nil at the host's end.
	accept func() (io.ReadWriteCloser, error)

	// r and unread belong to the reader. unread counts the bytes that are left of the current frame.
	r      *bufio.Reader
	unread uint32

	// writeMu is held for each write and for all of a pause. It guards frame, and is taken before mu.
	writeMu sync.Mutex
	frame   []byte

	// mu guards pause. To replace conn takes both locks, so either is enough to read conn.
	mu        sync.Mutex
	conn      io.ReadWriteCloser
	pause     *pause
	closed    chan struct{}
	closeOnce sync.Once
}

// A pause is how Pause and the reader signal each other at the host's end.
type pause struct {
	// drained is closed by the reader when the guest's end marker has come.
	drained chan struct{}
	// resumed gives the reader the new connection.
	resumed chan io.ReadWriteCloser
}

// Follow returns the guest's end, which calls accept for a new connection after each pause.
func Follow(conn io.ReadWriteCloser, accept func() (io.ReadWriteCloser, error)) *Conn {
	c := Lead(conn)
	c.accept = accept
	return c
}

// Lead returns the host's end, which decides when to pause.
func Lead(conn io.ReadWriteCloser) *Conn {
	return &Conn{conn: conn, r: bufio.NewReader(conn), closed: make(chan struct{})}
}

// Write sends p as one frame. It waits for a pause to end.
func (c *Conn) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil // an empty frame would be an end marker
	}
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	c.frame = binary.BigEndian.AppendUint32(c.frame[:0], uint32(len(p)))
	c.frame = append(c.frame, p...)
	n, err := c.conn.Write(c.frame)
	return max(0, n-headerSize), err
}

// Read reads from the stream. A pause makes progress only while some goroutine is in Read.
func (c *Conn) Read(p []byte) (int, error) {
	for c.unread == 0 {
		if err := c.readHeader(); err != nil {
			return 0, err
		}
	}
	n, err := c.r.Read(p[:min(int64(len(p)), int64(c.unread))])
	c.unread -= uint32(n)
	return n, err
}

// readHeader reads the length of the next frame. At an end marker it moves on to the next connection.
func (c *Conn) readHeader() error {
	var length [headerSize]byte
	if _, err := io.ReadFull(c.r, length[:]); err != nil {
		return err
	}
	c.unread = binary.BigEndian.Uint32(length[:])
	switch {
	case c.unread > 0:
		return nil
	case c.accept != nil:
		return c.acceptNext()
	default:
		return c.awaitResume()
	}
}

// acceptNext is the guest's part of a pause. It answers the host's end marker, and waits for a new connection.
func (c *Conn) acceptNext() error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if _, err := c.conn.Write(endMarker); err != nil {
		return err
	}
	c.conn.Close()
	conn, err := c.accept()
	if err != nil {
		return err
	}
	c.replaceConnLocked(conn)
	c.r.Reset(conn)
	return nil
}

// awaitResume is the host reader's part of a pause. It tells Pause that the connection is drained, and waits for the
// new connection.
func (c *Conn) awaitResume() error {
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

// replaceConnLocked closes the old connection and adopts conn, unless c is closed. The caller holds c.writeMu.
func (c *Conn) replaceConnLocked(conn io.ReadWriteCloser) {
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

// Pause waits until nothing is in flight, calls redial, and goes on over the connection that redial returns.
// If ctx ends before that call, or redial fails, c is closed.
func (c *Conn) Pause(ctx context.Context, redial func() (io.ReadWriteCloser, error)) error {
	stop := context.AfterFunc(ctx, func() { c.Close() })
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	p := &pause{drained: make(chan struct{}), resumed: make(chan io.ReadWriteCloser, 1)}
	c.mu.Lock()
	c.pause = p
	c.mu.Unlock()
	if _, err := c.conn.Write(endMarker); err != nil {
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
	c.replaceConnLocked(conn)
	p.resumed <- conn
	return nil
}

// Close ends the stream, even during a pause.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeOnce.Do(func() { close(c.closed) })
	return c.conn.Close()
}
