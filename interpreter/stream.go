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

// A stream parts one of a kernel's two outputs into text and messages.
type stream struct {
	marker []byte
	// onText gets whole characters, from between the messages "ready" and "done".
	onText      func(text []byte)
	onEarlyText func(text []byte)
	onMessage   func(from *stream, message []byte) error
	ready, done bool

	unread, message []byte
}

func (s *stream) feed(data []byte) error {
	s.unread = append(s.unread, data...)
	for !s.done {
		start := bytes.Index(s.unread, s.marker)
		if start < 0 {
			s.passText(len(s.unread) - s.undecided())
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

// undecided counts the last bytes, if they may be the start of a marker or of a character.
func (s *stream) undecided() int {
	for n := 1; n < len(s.marker) && n <= len(s.unread); n++ {
		end := s.unread[len(s.unread)-n:]
		if bytes.HasPrefix(s.marker, end) || !utf8.FullRune(end) {
			return n
		}
	}
	return 0
}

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

func (s *stream) addPiece(flags byte, piece []byte) error {
	if flags&firstPiece != 0 {
		s.message = s.message[:0] // an interrupt may have cut the one before short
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
