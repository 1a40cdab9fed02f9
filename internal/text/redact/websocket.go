package redact

import (
	"bufio"
	"encoding/binary"
	"io"
	"math"
)

const (
	finalBit, reservedBits, controlBit = 0x80, 0x70, 0x08
	maskedBit                          = 0x80
	maxShortLength                     = 125
)

// WebSocket masks the frames that a server sends. A message in one frame keeps
// its shape; in a fragmented one, the tail moves on to the next fragment.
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
		final, s.left = first&finalBit != 0, length
		held := length + uint64(s.held)
		s.out = appendFrameHeader(s.out, first, held-min(held, uint64(s.keepUnless(final))))
		if length == 0 {
			s.out, err = s.push(s.out, nil, s.keepUnless(final))
		}
		return err
	}
	return s
}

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

func readFrameHeader(r io.Reader) (first byte, length uint64, err error) {
	var start [2]byte
	if _, err := io.ReadFull(r, start[:]); err != nil {
		return 0, 0, err
	}
	var extended [8]byte
	switch length = uint64(start[1]); length {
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

func appendFrameHeader(out []byte, first byte, length uint64) []byte {
	switch {
	case length <= maxShortLength:
		return append(out, first, byte(length))
	case length <= math.MaxUint16:
		return binary.BigEndian.AppendUint16(append(out, first, maxShortLength+1), uint16(length))
	}
	return binary.BigEndian.AppendUint64(append(out, first, maxShortLength+2), length)
}
