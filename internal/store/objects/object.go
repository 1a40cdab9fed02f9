// Package objects is a content-addressed store of byte strings. Several processes may use one store.
//
// An object is a byte string, and its ref is its SHA-256. A blob is an object in its stored form, which is compressed
// if that is smaller. A pack is a file of blobs that never changes, and a draft is a pack that is still being written.
// All reading and writing happens in a [Session]. A sweep deletes the objects that are no longer needed.
package objects

import (
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// MaxSize bounds an object. Only a very large directory comes near it.
const MaxSize = 128 << 20

// ErrCorrupt reports data that is missing, or is not what its hash or format says. Package snapshot exports it.
var ErrCorrupt = errors.New("snapshot: damaged data")

// Corrupt returns an error that matches [ErrCorrupt], with details formatted as by [fmt.Errorf].
func Corrupt(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrCorrupt, fmt.Errorf(format, args...))
}

// A Ref is the SHA-256 of an object.
type Ref [sha256.Size]byte

// IsZero reports whether r refers to nothing.
func (r Ref) IsZero() bool { return r == Ref{} }

// String returns r in hexadecimal.
func (r Ref) String() string { return hex.EncodeToString(r[:]) }

// MarshalText returns r in hexadecimal.
func (r Ref) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (r *Ref) UnmarshalText(text []byte) error {
	if len(text) != hex.EncodedLen(len(r)) {
		return errors.New("not a hash")
	}
	_, err := hex.Decode(r[:], text)
	return err
}

// A Blob is an object as it is stored. Stored is compressed with zstd if it is shorter than Size, the object's length.
type Blob struct {
	Ref    Ref
	Size   uint32
	Stored []byte
}

// The constructors of the compressor and the decompressor fail only for invalid options.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false))
		return encoder
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderMaxMemory(MaxSize))
		return decoder
	})
)

// compress returns the blob of the object data. The blob is valid until buf is used again.
func compress(ref Ref, data []byte, buf *[]byte) Blob {
	*buf = compressor().EncodeAll(data, (*buf)[:0])
	blob := Blob{ref, uint32(len(data)), *buf}
	if len(blob.Stored) >= len(data) {
		blob.Stored = data
	}
	return blob
}

// Open returns the object in b, after checking it against its hash.
func (b Blob) Open() (data []byte, err error) {
	data = b.Stored
	if len(data) != int(b.Size) {
		data, err = decompressor().DecodeAll(b.Stored, make([]byte, 0, b.Size))
	}
	if err != nil || len(data) != int(b.Size) || sha256.Sum256(data) != b.Ref {
		return nil, Corrupt("object %.12s does not match its hash", b.Ref)
	}
	return data, nil
}

// A header describes a blob. It comes before the blob in a stream, and is the blob's entry in a pack's index.
type header struct {
	Ref          Ref
	Size, Stored uint32
}

const headerSize = sha256.Size + 8

// appendTo appends the headerSize bytes of h's encoding to buf.
func (h header) appendTo(buf []byte) []byte {
	buf = append(buf, h.Ref[:]...)
	buf = binary.BigEndian.AppendUint32(buf, h.Size)
	return binary.BigEndian.AppendUint32(buf, h.Stored)
}

// parseHeader decodes the first headerSize bytes of buf, and refuses impossible sizes.
func parseHeader(buf []byte) (header, error) {
	h := header{Ref(buf), binary.BigEndian.Uint32(buf[sha256.Size:]), binary.BigEndian.Uint32(buf[sha256.Size+4:])}
	if h.Size > MaxSize || h.Stored > h.Size {
		return h, Corrupt("an object of %d bytes is stored in %d", h.Size, h.Stored)
	}
	return h, nil
}

func (b Blob) header() header { return header{b.Ref, b.Size, uint32(len(b.Stored))} }

// WriteBlob writes b to a stream of blobs. The zero Blob ends the stream.
func WriteBlob(w io.Writer, b Blob) error {
	if _, err := w.Write(b.header().appendTo(nil)); err != nil {
		return err
	}
	_, err := w.Write(b.Stored)
	return err
}

// ReadBlobs reads a stream up to the zero Blob. It verifies each blob, and passes it to take.
func ReadBlobs(r *bufio.Reader, take func(Blob) error) error {
	for {
		blob, err := readBlob(r)
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			return Corrupt("the stream of objects is cut short")
		case err != nil, blob.header() == header{}:
			return err
		}
		if _, err := blob.Open(); err != nil {
			return err
		}
		if err := take(blob); err != nil {
			return err
		}
	}
}

// readBlob reads the next blob of a stream, without verifying it.
func readBlob(r io.Reader) (Blob, error) {
	var buf [headerSize]byte
	if _, err := io.ReadFull(r, buf[:]); err != nil {
		return Blob{}, err
	}
	h, err := parseHeader(buf[:])
	if err != nil {
		return Blob{}, err
	}
	blob := Blob{h.Ref, h.Size, make([]byte, h.Stored)}
	_, err = io.ReadFull(r, blob.Stored)
	return blob, err
}
