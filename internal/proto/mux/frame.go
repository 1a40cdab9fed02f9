// Package mux carries many message streams over one byte stream, to a peer that may be hostile. docs/protocol.md gives
// the format.
//
// A session is one use of the connection, from a handshake until either side fails. A new session can start in band,
// whatever state the previous one was left in, which is how a host takes over an agent that was restored from memory.
// Every buffer is bounded. Each stream has its own credit: the bytes that its sender may send before the receiver has
// read more.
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

// A Kind labels a message, for the layer above this package. It is at most 127.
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
	// headerSize covers a frame's type (1 byte), its payload's length (3 bytes) and its stream's id (4 bytes).
	headerSize = 8
	// trailer is the byte that ends every frame.
	trailer = 0x00
	// filler is the byte that a handshake starts with, to complete any frame that the peer is in the middle of. It
	// differs from trailer, so that such a frame is never taken for a whole one.
	filler = 0xFF
)

// ErrProtocol is the cause of a session's end when the peer broke the rules.
var ErrProtocol = errors.New("protocol violation")

// A frame is the unit on the connection: a message, or a control frame for one stream.
type frame struct {
	typ     byte
	stream  uint32
	payload []byte
}

func (f frame) appendHeader(buf []byte) []byte {
	buf = binary.BigEndian.AppendUint32(buf, uint32(f.typ)<<24|uint32(len(f.payload)))
	return binary.BigEndian.AppendUint32(buf, f.stream)
}

func (f frame) appendTo(buf []byte) []byte {
	return append(append(f.appendHeader(buf), f.payload...), trailer)
}

// A bufferPool recycles the buffers of large frames. Each session has its own pool, so that no guest's bytes can
// reach the reader of another guest.
type bufferPool struct{ pool sync.Pool }

type buffer [MaxMessage + 1]byte

func (b *bufferPool) get(size int) []byte {
	// A small frame gets a buffer of its own size, or else a peer's small frames could pin many times their credit.
	if size < MaxMessage/2 {
		return make([]byte, size)
	}
	if spare, ok := b.pool.Get().(*buffer); ok {
		return spare[:size]
	}
	return new(buffer)[:size]
}

// put recycles payload, if get took its buffer from the pool.
func (b *bufferPool) put(payload []byte) {
	if cap(payload) == len(buffer{}) {
		b.pool.Put((*buffer)(payload[:cap(payload)]))
	}
}

// readFrame reads one frame. An oversized or unterminated frame is an [ErrProtocol].
func readFrame(r io.Reader, spare *bufferPool) (frame, error) {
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
