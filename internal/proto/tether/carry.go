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
	// The dialling end keeps to the version of the answering one, which may be in
	// a Pod of an earlier release. So only the dialling end refuses a later version.
	oldest, version = 1, 1

	maxFrame = 64 << 10

	// A connection that is silent for several heartbeats is taken to have dropped.
	heartbeat  = 5 * time.Second
	maxSilence = 6 * heartbeat
)

// ErrProtocol is another end that no new connection would help.
var ErrProtocol = errors.New("the other end breaks the protocol")

var magic = [15]byte([]byte("sandbox-tether\n"))

// A hello opens a connection, from each side. It is the same in all versions.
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

const (
	kindData = 1 // that many bytes follow
	kindRead = 2 // that many have been read so far
	kindEnd  = 3
)

// Dial carries the stream on conn until that drops, and closes it.
func (s *Stream) Dial(conn io.ReadWriteCloser) error {
	c := s.newCarrier(conn)
	defer c.close()
	defer s.takeOver(conn)()
	if err := c.sayHello(); err != nil {
		return err
	}
	peer, err := c.hearHello()
	if err != nil {
		return err
	}
	if peer.Version > version {
		return fmt.Errorf("%w: it speaks version %d, and this end up to %d; upgrade this end: %w", ErrProtocol, peer.Version, version, errors.ErrUnsupported)
	}
	return c.carry(peer)
}

// Answer is [Stream.Dial] for the other side, where conn takes the place of any
// earlier one. A stream that is new to it starts afresh, and what was in flight is dropped.
func (s *Stream) Answer(conn io.ReadWriteCloser) error {
	c := s.newCarrier(conn)
	defer c.close()
	peer, err := c.hearHello()
	if err != nil {
		return errors.Join(err, c.sayHello()) // which tells it our version
	}
	defer s.takeOver(conn)()
	s.update(func() {
		if peer.Session != s.id {
			s.session = session{id: peer.Session}
		}
	})
	if err := c.sayHello(); err != nil {
		return err
	}
	return c.carry(peer)
}

func (s *Stream) takeOver(conn io.Closer) (leave func()) {
	s.update(func() { s.conn, conn = conn, s.conn })
	if conn != nil {
		conn.Close()
	}
	s.turn.Lock()
	return s.turn.Unlock
}

// A carrier is a stream on one connection. The stream's lock guards its numbers.
type carrier struct {
	*Stream
	conn     io.ReadWriteCloser
	from     *bufio.Reader
	watchdog *time.Timer

	sent, toldRead             uint64
	toldEnd, isDue, hasDropped bool
}

func (s *Stream) newCarrier(conn io.ReadWriteCloser) *carrier {
	return &carrier{Stream: s, conn: conn, from: bufio.NewReader(conn), watchdog: time.AfterFunc(maxSilence, func() { conn.Close() })}
}

func (c *carrier) close() {
	c.watchdog.Stop()
	c.conn.Close()
}

func (c *carrier) sayHello() error {
	h := hello{Magic: magic, Version: version}
	c.update(func() { h.Session, h.Received = c.id, c.read+uint64(c.inbox.Len()) })
	return binary.Write(c.conn, binary.BigEndian, h)
}

func (c *carrier) hearHello() (h hello, err error) {
	switch err = binary.Read(c.from, binary.BigEndian, &h); {
	case err != nil:
	case h.Magic != magic:
		err = fmt.Errorf("%w: it sent no greeting", ErrProtocol)
	case h.Version < oldest:
		err = fmt.Errorf("%w: it speaks version %d, and this end none before %d", ErrProtocol, h.Version, oldest)
	}
	return h, err
}

func (c *carrier) carry(peer hello) (err error) {
	c.update(func() {
		if c.sent, c.isDue = peer.Received, true; peer.Session != c.id || c.sent < c.peerRead || c.sent > c.written() {
			err = fmt.Errorf("%w: it has lost its place", ErrProtocol)
		}
	})
	if err != nil {
		return err
	}
	var sending sync.WaitGroup
	sending.Go(c.send)
	err = c.receive()
	c.update(func() { c.hasDropped = true })
	c.conn.Close()
	sending.Wait()
	return err
}

func (s *session) written() uint64 { return s.peerRead + uint64(s.unread.Len()) }

func (c *carrier) send() {
	defer c.conn.Close()
	pulse := time.AfterFunc(heartbeat, func() { c.update(func() { c.isDue = true }) })
	defer pulse.Stop()
	for frame := c.nextFrame(nil); frame != nil; frame = c.nextFrame(frame[:0]) {
		if _, err := c.conn.Write(frame); err != nil {
			return
		}
		pulse.Reset(heartbeat)
	}
}

// nextFrame returns nil once the connection has dropped.
func (c *carrier) nextFrame(buf []byte) []byte {
	start := func(kind uint8, number uint64) []byte {
		return binary.BigEndian.AppendUint64(append(buf, kind), number)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.hasDropped {
		switch waiting := c.unread.Bytes()[c.sent-c.peerRead:]; {
		case c.isDue, c.read-c.toldRead >= window/4:
			c.isDue, c.toldRead = false, c.read
			return start(kindRead, c.read)
		case len(waiting) > 0:
			waiting = waiting[:min(len(waiting), maxFrame)]
			c.sent += uint64(len(waiting))
			return append(start(kindData, uint64(len(waiting))), waiting...)
		case c.isEnding && !c.toldEnd:
			c.toldEnd = true
			return start(kindEnd, 0)
		}
		c.changed.Wait()
	}
	return nil
}

// receive never waits for a reader, since the window leaves room for all that may come.
func (c *carrier) receive() (err error) {
	var buf []byte
	for err == nil {
		var h header
		if err := binary.Read(c.from, binary.BigEndian, &h); err != nil {
			return err
		}
		if h.Kind == kindData && h.Number <= maxFrame {
			buf = append(buf[:0], make([]byte, h.Number)...)
			if _, err := io.ReadFull(c.from, buf); err != nil {
				return err
			}
		}
		c.watchdog.Reset(maxSilence)
		c.update(func() { err = c.accept(h, buf) })
	}
	return err
}

func (c *carrier) accept(h header, data []byte) error {
	switch c.heard, c.hasConnected = time.Now(), true; {
	case h.Kind == kindData && h.Number <= maxFrame && c.inbox.Len()+len(data) <= window && !c.HasEnded():
		c.inbox.Write(data)
	case h.Kind == kindRead && c.peerRead <= h.Number && h.Number <= c.sent:
		c.unread.Next(int(h.Number - c.peerRead))
		c.peerRead = h.Number
	case h.Kind == kindEnd && !c.HasEnded():
		close(c.ended)
	case h.Kind != kindEnd:
		return fmt.Errorf("%w: a frame of kind %d has the number %d", ErrProtocol, h.Kind, h.Number)
	}
	return nil
}
