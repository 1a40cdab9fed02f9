// Package tether keeps one byte stream going over connections that drop. Each end holds what it has written until the
// other end has read that, and a new connection goes on from there. The host is the dialling end, and a Pod's link is
// the answering end. Neither trusts the other. docs/protocol.md gives the format.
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

// A Stream is one end of the byte stream. [Stream.Dial] or [Stream.Answer] gives it a connection.
type Stream struct {
	// carrierMu is held for as long as a connection carries the stream. It is taken before mu.
	carrierMu sync.Mutex

	// mu guards the fields below, and those of the current carrier.
	mu        sync.Mutex
	changed   sync.Cond
	conn      io.Closer // the newest connection, which may have dropped
	lastHeard time.Time
	session
	hasConnected bool          // a frame has come from the other end
	isEnding     bool          // End has been called
	isClosed     bool          // Close has been called
	ended        chan struct{} // closed when the other end has called End
}

// A session is the state of the stream during the life of one dialling end. Its offsets count bytes from its start.
type session struct {
	id [16]byte
	// unread holds what this end has written from the offset peerRead on, which the other end has yet to read.
	unread   bytes.Buffer
	peerRead uint64
	// inbox holds what has arrived from the offset read on, which this end has yet to read.
	inbox bytes.Buffer
	read  uint64
}

// New returns a stream that has no connection yet.
func New() *Stream {
	s := &Stream{lastHeard: time.Now(), ended: make(chan struct{})}
	s.changed.L = &s.mu
	rand.Read(s.id[:])
	return s
}

// Read waits for data, even while there is no connection. It returns [io.EOF] after the other end's [Stream.End].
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

// Write queues p. It waits while the other end has a whole window left to read.
func (s *Stream) Write(p []byte) (written int, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for written < len(p) {
		room := window - s.unread.Len()
		switch {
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

// Close makes this end's reads and writes fail. It tells the other end nothing.
func (s *Stream) Close() error {
	s.update(func() { s.isClosed = true })
	return nil
}

// Silence returns the time since the other end was last heard. While a connection works, heartbeats keep it short.
func (s *Stream) Silence() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.lastHeard)
}

// HasConnected reports whether the other end was ever heard.
func (s *Stream) HasConnected() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.hasConnected
}

// update calls change under s.mu, and wakes all who wait.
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
