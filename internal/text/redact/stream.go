package redact

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
)

const chunk = 32 << 10

// Framing says where a stream's messages end.
type Framing int

const (
	// Lines is for any stream, such as server-sent events.
	Lines Framing = iota
	// Envelopes are gRPC's: a byte of flags, four of length, and the message.
	Envelopes
)

// ErrUnreadable ends a stream in which a secret could be hidden.
var ErrUnreadable = errors.New("a message is compressed or masked")

// A stream is a reader that searches another reader. Each call of step reads a little, and appends to out what
// may be released.
type stream struct {
	window
	from io.Reader
	step func() error

	in, out []byte
	unread  []byte
	err     error
	// left is what remains of the present message or frame.
	left uint64
}

func (s *stream) Read(p []byte) (int, error) {
	for len(s.unread) == 0 {
		if s.err != nil {
			return 0, s.err
		}
		s.out = s.out[:0]
		s.err = s.step()
		s.unread = s.out
	}
	n := copy(p, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

// read reads once, up to most bytes. Its buffer starts small, since most bodies are small.
func (s *stream) read(most uint64) ([]byte, error) {
	if len(s.in) == cap(s.in) && cap(s.in) < chunk {
		s.in = make([]byte, max(2<<10, 4*cap(s.in)))
	}
	n, err := s.from.Read(s.in[:min(uint64(cap(s.in)), most)])
	s.in = s.in[:n]
	return s.in, err
}

// Reader masks what is read from r. If r fails, the tail is never released,
// since it may be the start of a secret.
func (set Set) Reader(r io.Reader, framing Framing) io.Reader { return set.Watch(r, framing, nil) }

// Watch passes r on unchanged, and calls found for each text of the set in r. If found returns an error, the
// stream ends with that error before any byte of the text.
func (set Set) Watch(r io.Reader, framing Framing, found func(text string) error) io.Reader {
	s := &stream{window: window{Set: set, found: found}, from: r}
	s.step = s.stepLines
	if framing == Envelopes {
		s.from = bufio.NewReader(r)
		s.step = s.stepEnvelopes
	}
	return s
}

// stepLines is the step of a stream with [Lines] framing.
func (s *stream) stepLines() (err error) {
	data, readErr := s.read(chunk)
	if errors.Is(readErr, io.EOF) {
		s.out, err = s.push(s.out, data, 0)
	} else {
		s.out, err = s.pushLines(s.out, data)
	}
	if err != nil {
		return err
	}
	return readErr
}

// stepEnvelopes is the step of a stream with [Envelopes] framing.
func (s *stream) stepEnvelopes() (err error) {
	if s.left > 0 {
		return s.payload(true)
	}
	const compressed = 1
	var prefix [5]byte
	if _, err := io.ReadFull(s.from, prefix[:]); err != nil {
		return err
	}
	if prefix[0]&compressed != 0 && s.found == nil {
		return ErrUnreadable
	}
	s.left = uint64(binary.BigEndian.Uint32(prefix[1:]))
	// The prefix is searched too, in case the stream is not what it claims to be.
	s.out, err = s.push(s.out, prefix[:], s.keepUnless(s.left == 0))
	return err
}

// keepUnless returns how many bytes to hold back: none if the message has ended, and otherwise the tail.
func (s *stream) keepUnless(ended bool) int {
	if ended {
		return 0
	}
	return s.tail
}

// payload passes on some of the current frame. final says that the frame is the last of its message.
func (s *stream) payload(final bool) (err error) {
	data, readErr := s.read(s.left)
	s.left -= uint64(len(data))
	s.out, err = s.push(s.out, data, s.keepUnless(final && s.left == 0))
	if err != nil || s.left == 0 {
		return err
	}
	if errors.Is(readErr, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return readErr
}
