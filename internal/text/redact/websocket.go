package redact

import (
	"bufio"
	"encoding/binary"
	"io"
	"math"
)

const (
	// These bits are in the first byte of a frame.
	finalBit     = 0x80
	reservedBits = 0x70
	controlBit   = 0x08
	// maskedBit is in the second byte.
	maskedBit      = 0x80
	maxShortLength = 125
)

// WebSocket masks the frames that a server sends. A message in one frame keeps its shape. In a fragmented
// message, the tail moves on to the next fragment.
func (set Set) WebSocket(r io.Reader) io.Reader {
	s := &stream{window: window{Set: set}, from: bufio.NewReader(r)}
	var final bool
	s.step = func() (err error) {
		if s.left > 0 {
			return s.payload(final)
		}
		first, length, err := readFrameHeader(s.from)
		if err != nil {
			return err
		}
		if first&controlBit != 0 {
			return s.controlFrame(first, length)
		}
		final = first&finalBit != 0
		s.left = length
		held := length + uint64(s.held)
		s.out = appendFrameHeader(s.out, first, held-min(held, uint64(s.keepUnless(final))))
		if length == 0 {
			s.out, err = s.push(s.out, nil, s.keepUnless(final))
		}
		return err
	}
	return s
}

// controlFrame masks a whole ping, pong or close frame, which may come between a message's fragments.
func (s *stream) controlFrame(first byte, length uint64) error {
	if length > maxShortLength {
		return ErrUnreadable
	}
	payload := make([]byte, length)
	if _, err := io.ReadFull(s.from, payload); err != nil {
		return io.ErrUnexpectedEOF
	}
	s.out = append(appendFrameHeader(s.out, first, length), s.String(string(payload))...)
	return nil
}

// readFrameHeader returns a frame's first byte and the length of its payload. It refuses a frame that is masked
// or uses an extension.
func readFrameHeader(r io.Reader) (first byte, length uint64, err error) {
	var start [2]byte
	if _, err := io.ReadFull(r, start[:]); err != nil {
		return 0, 0, err
	}
	var extended [8]byte
	length = uint64(start[1])
	switch length {
	case maxShortLength + 1:
		_, err = io.ReadFull(r, extended[6:])
		length = binary.BigEndian.Uint64(extended[:])
	case maxShortLength + 2:
		_, err = io.ReadFull(r, extended[:])
		length = binary.BigEndian.Uint64(extended[:])
	}
	if start[0]&reservedBits != 0 || start[1]&maskedBit != 0 || length > math.MaxInt64/2 {
		err = ErrUnreadable
	}
	return start[0], length, err
}

// appendFrameHeader encodes the header of an unmasked frame.
func appendFrameHeader(out []byte, first byte, length uint64) []byte {
	switch {
	case length <= maxShortLength:
		return append(out, first, byte(length))
	case length <= math.MaxUint16:
		return binary.BigEndian.AppendUint16(append(out, first, maxShortLength+1), uint16(length))
	}
	return binary.BigEndian.AppendUint64(append(out, first, maxShortLength+2), length)
}
