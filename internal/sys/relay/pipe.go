package relay

import (
	"bytes"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

const pipeBuffer = 128 << 10

// Pipe is like [net.Pipe], but has buffers and half closes, as TLS and HTTP expect of a socket.
func Pipe() (a, b net.Conn) {
	ab, ba := newHalf(), newHalf()
	return pipe{in: ba, out: ab}, pipe{in: ab, out: ba}
}

// A half is one direction of a pipe. mu guards all the other fields.
type half struct {
	mu                          sync.Mutex
	changed                     sync.Cond
	buffer                      bytes.Buffer
	writerClosed, readerClosed  bool
	readDeadline, writeDeadline deadline
}

// A deadline has a timer that wakes the waiters of its half.
type deadline struct {
	at    time.Time
	timer *time.Timer
}

func (d deadline) passed() bool { return !d.at.IsZero() && !time.Now().Before(d.at) }

func newHalf() *half {
	h := new(half)
	h.changed.L = &h.mu
	return h
}

// change runs apply under the lock, and wakes all waiters. It returns nil, for the methods of [net.Conn].
func (h *half) change(apply func()) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	apply()
	h.changed.Broadcast()
	return nil
}

func (h *half) setDeadline(d *deadline, at time.Time) error {
	return h.change(func() {
		if d.timer != nil {
			d.timer.Stop()
		}
		*d = deadline{at: at}
		if !at.IsZero() {
			d.timer = time.AfterFunc(time.Until(at), func() { _ = h.change(func() {}) })
		}
	})
}

// A pipe is one end of a [Pipe].
type pipe struct{ in, out *half }

func (p pipe) Read(data []byte) (int, error) {
	h := p.in
	h.mu.Lock()
	defer h.mu.Unlock()
	for ; ; h.changed.Wait() {
		switch {
		case h.readerClosed:
			return 0, net.ErrClosed
		case h.readDeadline.passed():
			return 0, os.ErrDeadlineExceeded
		case h.buffer.Len() > 0, len(data) == 0:
			h.changed.Broadcast()
			return h.buffer.Read(data)
		case h.writerClosed:
			return 0, io.EOF
		}
	}
}

func (p pipe) Write(data []byte) (written int, _ error) {
	h := p.out
	h.mu.Lock()
	defer h.mu.Unlock()
	for ; ; h.changed.Wait() {
		switch {
		case h.writerClosed, h.readerClosed:
			return written, io.ErrClosedPipe
		case h.writeDeadline.passed():
			return written, os.ErrDeadlineExceeded
		}
		if n := min(len(data)-written, pipeBuffer-h.buffer.Len()); n > 0 {
			h.buffer.Write(data[written : written+n])
			written += n
			h.changed.Broadcast()
		}
		if written == len(data) {
			return written, nil
		}
	}
}

func (p pipe) CloseWrite() error { return p.out.change(func() { p.out.writerClosed = true }) }

func (p pipe) Close() error {
	_ = p.in.change(func() { p.in.readerClosed = true })
	_ = p.SetDeadline(time.Time{})
	return p.CloseWrite()
}

func (p pipe) SetDeadline(t time.Time) error {
	_ = p.SetReadDeadline(t)
	return p.SetWriteDeadline(t)
}

func (p pipe) SetReadDeadline(t time.Time) error  { return p.in.setDeadline(&p.in.readDeadline, t) }
func (p pipe) SetWriteDeadline(t time.Time) error { return p.out.setDeadline(&p.out.writeDeadline, t) }
func (pipe) LocalAddr() net.Addr                  { return &net.UnixAddr{Net: "pipe"} }
func (pipe) RemoteAddr() net.Addr                 { return &net.UnixAddr{Net: "pipe"} }
