package tether

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"
)

const (
	// oldest and version bound the versions of the format that this release speaks. The dialling end keeps to the
	// version of the answering end, which may be in a Pod of an earlier release. So only the dialling end refuses a
	// later version.
	oldest  = 1
	version = 1

	maxFrame = 64 << 10

	// heartbeat is the longest that a connection goes without a frame.
	heartbeat = 5 * time.Second
	// maxSilence is the time without a frame after which a connection is taken to have dropped.
	maxSilence = 6 * heartbeat
)

// ErrProtocol means that the other end misbehaves, so that a new connection would not help.
var ErrProtocol = errors.New("the other end breaks the protocol")

var magic = [15]byte([]byte("sandbox-tether\n"))

// A hello is the first message on a connection, from each side. It is the same in all versions. Received is the
// offset from which the other side is to send.
type hello struct {
	Magic    [len(magic)]byte
	Version  uint8
	Session  [16]byte
	Received uint64
}

// A header starts a frame.
type header struct {
	Kind   uint8
	Number uint64
}

// These are the kinds of frame, which say what the header's Number means.
const (
	kindData = 1 // Number bytes follow
	kindRead = 2 // the sender has read Number bytes so far; this is also the heartbeat
	kindEnd  = 3 // no more data follows
)

// Dial carries the stream on conn until conn drops, and closes conn.
func (s *Stream) Dial(conn io.ReadWriteCloser) error {
	c := s.newCarrier(conn)
	defer c.close()
	release := s.takeOver(conn)
	defer release()
	if err := c.sendHello(); err != nil {
		return err
	}
	peer, err := c.receiveHello()
	if err != nil {
		return err
	}
	if peer.Version > version {
		return fmt.Errorf("%w: %w: the other end speaks version %d, and this end up to %d; upgrade this end",
			ErrProtocol, errors.ErrUnsupported, peer.Version, version)
	}
	return c.carry(peer)
}

// Answer is the counterpart of [Stream.Dial]. conn takes the place of any earlier connection. If the dialling end is
// a new one, the stream starts afresh, and what was in flight is dropped.
func (s *Stream) Answer(conn io.ReadWriteCloser) error {
	c := s.newCarrier(conn)
	defer c.close()
	peer, err := c.receiveHello()
	if err != nil {
		sendErr := c.sendHello() // so that the other end learns this end's version
		return errors.Join(err, sendErr)
	}
	release := s.takeOver(conn)
	defer release()
	s.update(func() {
		if peer.Session != s.id {
			s.session = session{id: peer.Session}
		}
	})
	if err := c.sendHello(); err != nil {
		return err
	}
	return c.carry(peer)
}

// takeOver closes the previous connection, and waits until its carrier has let go of the stream.
func (s *Stream) takeOver(conn io.Closer) (release func()) {
	var previous io.Closer
	s.update(func() {
		previous = s.conn
		s.conn = conn
	})
	if previous != nil {
		previous.Close()
	}
	s.carrierMu.Lock()
	return s.carrierMu.Unlock
}

// A carrier moves a stream's data over one connection.
type carrier struct {
	*Stream
	conn io.ReadWriteCloser
	from *bufio.Reader
	// watchdog closes conn after maxSilence.
	watchdog *time.Timer

	// Stream.mu guards the fields below.
	sent           uint64 // the offset up to which data has been sent
	reportedRead   uint64 // the Number of the last kindRead that was sent
	hasSentEnd     bool
	isHeartbeatDue bool
	hasDropped     bool
}

func (s *Stream) newCarrier(conn io.ReadWriteCloser) *carrier {
	watchdog := time.AfterFunc(maxSilence, func() { conn.Close() })
	return &carrier{Stream: s, conn: conn, from: bufio.NewReader(conn), watchdog: watchdog}
}

func (c *carrier) sendHello() error {
	h := hello{Magic: magic, Version: version}
	c.update(func() {
		h.Session = c.id
		h.Received = c.read + uint64(c.inbox.Len())
	})
	return binary.Write(c.conn, binary.BigEndian, h)
}

func (c *carrier) receiveHello() (hello, error) {
	var h hello
	if err := binary.Read(c.from, binary.BigEndian, &h); err != nil {
		return h, err
	}
	if h.Magic != magic {
		return h, fmt.Errorf("%w: the connection has no greeting", ErrProtocol)
	}
	if h.Version < oldest {
		return h, fmt.Errorf("%w: the other end speaks version %d, and this end none before %d",
			ErrProtocol, h.Version, oldest)
	}
	return h, nil
}

// carry sends and receives frames, from where the peer's hello says, until the connection drops.
func (c *carrier) carry(peer hello) error {
	var canResume bool
	c.update(func() {
		c.sent = peer.Received
		c.isHeartbeatDue = true
		canResume = peer.Session == c.id && c.peerRead <= c.sent && c.sent <= c.writtenLocked()
	})
	if !canResume {
		return fmt.Errorf("%w: the other end has lost its place", ErrProtocol)
	}
	var sending sync.WaitGroup
	sending.Go(c.send)
	err := c.receive()
	c.update(func() { c.hasDropped = true })
	c.conn.Close()
	sending.Wait()
	return err
}

// writtenLocked returns the offset up to which this end has written.
func (s *session) writtenLocked() uint64 { return s.peerRead + uint64(s.unread.Len()) }

// send writes frames until the connection drops.
func (c *carrier) send() {
	defer c.conn.Close()
	idle := time.AfterFunc(heartbeat, func() {
		c.update(func() { c.isHeartbeatDue = true })
	})
	defer idle.Stop()
	var frame []byte
	for {
		frame = c.nextFrame(frame[:0])
		if frame == nil {
			return
		}
		if _, err := c.conn.Write(frame); err != nil {
			return
		}
		idle.Reset(heartbeat)
	}
}

// nextFrame waits for something to send, and appends its frame to buf. It returns nil once the connection has dropped.
func (c *carrier) nextFrame(buf []byte) []byte {
	withHeader := func(kind uint8, number uint64) []byte {
		return binary.BigEndian.AppendUint64(append(buf, kind), number)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.hasDropped {
		unsent := c.unread.Bytes()[c.sent-c.peerRead:]
		switch {
		case c.isHeartbeatDue, c.read-c.reportedRead >= window/4:
			c.isHeartbeatDue = false
			c.reportedRead = c.read
			return withHeader(kindRead, c.read)
		case len(unsent) > 0:
			data := unsent[:min(len(unsent), maxFrame)]
			c.sent += uint64(len(data))
			return append(withHeader(kindData, uint64(len(data))), data...)
		case c.isEnding && !c.hasSentEnd:
			c.hasSentEnd = true
			return withHeader(kindEnd, 0)
		}
		c.changed.Wait()
	}
	return nil
}

// receive reads frames until the connection drops. It never waits for the stream's reader, since the inbox has room
// for all that the other end may send.
func (c *carrier) receive() error {
	var data []byte
	for {
		var h header
		if err := binary.Read(c.from, binary.BigEndian, &h); err != nil {
			return err
		}
		if h.Kind == kindData && h.Number <= maxFrame {
			data = append(data[:0], make([]byte, h.Number)...)
			if _, err := io.ReadFull(c.from, data); err != nil {
				return err
			}
		}
		c.watchdog.Reset(maxSilence)
		var err error
		c.update(func() { err = c.applyFrameLocked(h, data) })
		if err != nil {
			return err
		}
	}
}

// applyFrameLocked applies one frame from the other end. data counts only in a frame of kindData.
func (c *carrier) applyFrameLocked(h header, data []byte) error {
	c.lastHeard = time.Now()
	c.hasConnected = true
	switch {
	case h.Kind == kindData && h.Number <= maxFrame && c.inbox.Len()+len(data) <= window && !c.HasEnded():
		c.inbox.Write(data)
	case h.Kind == kindRead && c.peerRead <= h.Number && h.Number <= c.sent:
		c.unread.Next(int(h.Number - c.peerRead))
		c.peerRead = h.Number
	case h.Kind == kindEnd:
		if !c.HasEnded() { // the other end repeats this frame on each new connection
			close(c.ended)
		}
	default:
		return fmt.Errorf("%w: a frame of kind %d has the number %d", ErrProtocol, h.Kind, h.Number)
	}
	return nil
}

func (c *carrier) close() {
	c.watchdog.Stop()
	c.conn.Close()
}
