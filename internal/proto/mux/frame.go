// Package mux carries many message streams over one byte stream, to a peer that
// may be hostile. Every buffer is bounded, each stream has back-pressure of its
// own, and a session can be started afresh in band, whatever state the previous
// one was left in. docs/protocol.md gives the format.
package mux

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
)

// MaxMessage is the size of the largest message.
const MaxMessage = 64 << 10

// A Kind is a label on a message, for the layer above. It is at most 127.
type Kind byte

// Frame types. The high bit marks a message, and the rest is then its Kind.
const (
	frameOpen byte = iota + 1
	frameCredit
	frameEnd
	frameClose

	frameMessage byte = 0x80
)

const (
	headerSize = 8
	// trailer ends every frame. Filler differs from it, so that a frame which
	// filler completed is never taken for a whole one.
	trailer = 0x00
	filler  = 0xFF
)

// ErrProtocol is the cause of a session's end when the peer broke the rules.
var ErrProtocol = errors.New("protocol violation")

type frame struct {
	typ     byte
	stream  uint32
	payload []byte
}

func (f frame) appendTo(buf []byte) []byte {
	buf = binary.BigEndian.AppendUint32(buf, uint32(f.typ)<<24|uint32(len(f.payload)))
	buf = binary.BigEndian.AppendUint32(buf, f.stream)
	return append(append(buf, f.payload...), trailer)
}

// buffers recycles those of large frames. Each session has its own, so that no guest's bytes can pass to another's reader.
type buffers struct{ pool sync.Pool }

type buffer [MaxMessage + 1]byte

func (b *buffers) get(size int) []byte {
	if size < MaxMessage/2 { // or a peer's small frames could hold many times its window
		return make([]byte, size)
	}
	if spare, ok := b.pool.Get().(*buffer); ok {
		return spare[:size]
	}
	return new(buffer)[:size]
}

func (b *buffers) put(payload []byte) {
	if cap(payload) == len(buffer{}) {
		b.pool.Put((*buffer)(payload[:cap(payload)]))
	}
}

func readFrame(r io.Reader, spare *buffers) (frame, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return frame{}, err
	}
	size := binary.BigEndian.Uint32(header[:]) & (1<<24 - 1)
	if size > MaxMessage {
		return frame{}, fmt.Errorf("%w: a frame of %d bytes", ErrProtocol, size)
	}
	body := spare.get(int(size) + 1)
	if _, err := io.ReadFull(r, body); err != nil {
		return frame{}, err
	}
	if body[size] != trailer {
		return frame{}, fmt.Errorf("%w: an unterminated frame", ErrProtocol)
	}
	return frame{typ: header[0], stream: binary.BigEndian.Uint32(header[4:]), payload: body[:size]}, nil
}
