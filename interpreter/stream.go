package interpreter

import (
	"bytes"
	"errors"
	"fmt"
	"unicode/utf8"
)

// A kernel's own messages travel in the midst of what its cell prints, as frames:
//
//	NUL, the call's token, a digit of flags, a piece of the message, a newline
//
// The token is random and new for each call, so no output is taken for a frame by accident.
const (
	// maxFrame is what a pipe writes in one piece, whoever else is writing to it.
	maxFrame   = 4096
	maxMessage = 16 << 20

	firstPiece = 1
	lastPiece  = 2
)

var errProtocol = errors.New("the kernel broke its protocol")

// A stream splits one of a kernel's two outputs into text and messages.
type stream struct {
	// marker starts each frame: a NUL and the call's token.
	marker []byte
	// onText gets whole characters, from between the messages "ready" and "done".
	onText func(text []byte)
	// onEarlyText gets the text that comes before "ready".
	onEarlyText func(text []byte)
	onMessage   func(from *stream, message []byte) error
	// ready and done say that the message of that name has come.
	ready, done bool

	// unread is output that has not been passed on yet.
	unread []byte
	// message is the pieces of the current message so far.
	message []byte
}

// feed takes more output, and passes on the text and the messages that are complete.
func (s *stream) feed(data []byte) error {
	s.unread = append(s.unread, data...)
	for !s.done {
		start := bytes.Index(s.unread, s.marker)
		if start < 0 {
			s.passText(len(s.unread) - s.incompleteSuffix())
			return nil
		}
		s.passText(start)
		length := bytes.IndexByte(s.unread[:min(len(s.unread), maxFrame)], '\n')
		if length < 0 && len(s.unread) < maxFrame {
			return nil
		}
		if length <= len(s.marker) {
			return fmt.Errorf("%w: a frame is empty, or longer than %d bytes", errProtocol, maxFrame)
		}
		frame := s.unread[len(s.marker):length]
		s.unread = s.unread[length+1:]
		if err := s.addPiece(frame[0]-'0', frame[1:]); err != nil {
			return err
		}
	}
	s.unread = nil
	return nil
}

// incompleteSuffix counts the last unread bytes that may be the start of a marker or of a character.
func (s *stream) incompleteSuffix() int {
	for n := 1; n < len(s.marker) && n <= len(s.unread); n++ {
		end := s.unread[len(s.unread)-n:]
		if bytes.HasPrefix(s.marker, end) || !utf8.FullRune(end) {
			return n
		}
	}
	return 0
}

// passText passes the first length unread bytes on as text.
func (s *stream) passText(length int) {
	text := s.unread[:length]
	s.unread = s.unread[length:]
	switch {
	case length == 0:
	case s.ready && s.onText != nil:
		s.onText(text)
	case !s.ready && s.onEarlyText != nil:
		s.onEarlyText(text)
	}
}

// addPiece adds a frame's contents to the current message, and passes the message on after its last piece.
func (s *stream) addPiece(flags byte, piece []byte) error {
	if flags&firstPiece != 0 {
		s.message = s.message[:0] // an interrupt may have cut the previous message short
	}
	if len(s.message)+len(piece) > maxMessage {
		return fmt.Errorf("%w: a message is longer than %d bytes", errProtocol, maxMessage)
	}
	s.message = append(s.message, piece...)
	if flags&lastPiece == 0 {
		return nil
	}
	message := s.message
	s.message = nil
	return s.onMessage(s, message)
}
