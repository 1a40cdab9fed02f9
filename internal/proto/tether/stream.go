// Package tether keeps one byte stream going over connections that drop. Each
// end holds what it has written until the other has read it, and a new connection
// goes on from there. Neither end trusts the other. docs/protocol.md gives the format.
package tether

import (
	"bytes"
	"crypto/rand"
	"io"
	"net"
	"sync"
	"time"
)

// window bounds the bytes that have been written at one end and not read at the other.
const window = 2 << 20

// A Stream is one end. [Stream.Dial] or [Stream.Answer] gives it a connection.
type Stream struct {
	// turn is held by the connection in use.
	turn sync.Mutex

	mu      sync.Mutex
	changed sync.Cond
	conn    io.Closer // the newest, which may have dropped
	heard   time.Time
	session
	hasConnected, isEnding, isClosed bool
	ended                            chan struct{}
}

// A session is the life of one dialling end. Its numbers count bytes from its start.
type session struct {
	id [16]byte
	// unread holds what was written from peerRead on.
	unread   bytes.Buffer
	peerRead uint64
	// inbox holds what has come from read on.
	inbox bytes.Buffer
	read  uint64
}

// New returns a stream that has no connection yet.
func New() *Stream {
	s := &Stream{heard: time.Now(), ended: make(chan struct{})}
	s.changed.L = &s.mu
	rand.Read(s.id[:])
	return s
}

// Read waits through the loss of a connection. It gives [io.EOF] after the other end's [Stream.End].
func (s *Stream) Read(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.inbox.Len() == 0 && !s.isClosed && !s.HasEnded() {
		s.changed.Wait()
	}
	if s.isClosed {
		return 0, net.ErrClosed
	}
	n, err := s.inbox.Read(p)
	s.read += uint64(n)
	s.changed.Broadcast()
	return n, err
}

// Write waits while the other end has a window's worth to read.
func (s *Stream) Write(p []byte) (written int, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for written < len(p) {
		switch room := window - s.unread.Len(); {
		case s.isClosed, s.isEnding:
			return written, net.ErrClosed
		case room == 0:
			s.changed.Wait()
		default:
			n, _ := s.unread.Write(p[written:min(len(p), written+room)])
			written += n
			s.changed.Broadcast()
		}
	}
	return written, nil
}

// End tells the other end that nothing follows what has been written.
func (s *Stream) End() { s.update(func() { s.isEnding = true }) }

// Ended is closed once the other end's [Stream.End] has come.
func (s *Stream) Ended() <-chan struct{} { return s.ended }

// Close fails this end's reads and writes, and tells the other nothing.
func (s *Stream) Close() error {
	s.update(func() { s.isClosed = true })
	return nil
}

// Silence is the time since the other end was last heard. On a connection that works, it stays under a few seconds.
func (s *Stream) Silence() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.heard)
}

// HasConnected reports whether the other end was ever heard.
func (s *Stream) HasConnected() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.hasConnected
}

func (s *Stream) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.changed.Broadcast()
}

// HasEnded reports whether [Stream.Ended] is closed.
func (s *Stream) HasEnded() bool {
	select {
	case <-s.ended:
		return true
	default:
		return false
	}
}
