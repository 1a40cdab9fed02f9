// Package objects keeps blobs by their hash, compressed, in pack files that
// never change. Several processes may use one store.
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

// ErrCorrupt is data that is missing, or not what its hash or format says.
var ErrCorrupt = errors.New("damaged snapshot data")

// Corrupt describes damage.
func Corrupt(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrCorrupt, fmt.Errorf(format, args...))
}

// A Ref is the SHA-256 of an object.
type Ref [sha256.Size]byte

// IsZero reports whether r refers to nothing.
func (r Ref) IsZero() bool   { return r == Ref{} }
func (r Ref) String() string { return hex.EncodeToString(r[:]) }

// MarshalText gives hexadecimal.
func (r Ref) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (r *Ref) UnmarshalText(text []byte) error {
	if len(text) != hex.EncodedLen(len(r)) {
		return errors.New("not a hash")
	}
	_, err := hex.Decode(r[:], text)
	return err
}

// A Blob is an object as it is stored: as zstd if that is smaller, and otherwise as it is.
type Blob struct {
	Ref    Ref
	Size   uint32
	Stored []byte
}

var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false)) // the options are valid
		return encoder
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderMaxMemory(MaxSize)) // as above
		return decoder
	})
)

// compress returns a blob that is good until buf is used again.
func compress(ref Ref, data []byte, buf *[]byte) Blob {
	*buf = compressor().EncodeAll(data, (*buf)[:0])
	blob := Blob{ref, uint32(len(data)), *buf}
	if len(blob.Stored) >= len(data) {
		blob.Stored = data
	}
	return blob
}

// Open returns the object, if it is what its hash says.
func (b Blob) Open() (data []byte, err error) {
	if data = b.Stored; len(data) != int(b.Size) {
		data, err = decompressor().DecodeAll(b.Stored, make([]byte, 0, b.Size))
	}
	if err != nil || len(data) != int(b.Size) || sha256.Sum256(data) != b.Ref {
		return nil, Corrupt("object %.12s does not match its hash", b.Ref)
	}
	return data, nil
}

// A header precedes a blob in a stream, and stands for it in a pack's index.
type header struct {
	Ref          Ref
	Size, Stored uint32
}

const headerSize = sha256.Size + 8

func (h header) appendTo(buf []byte) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(append(buf, h.Ref[:]...), h.Size), h.Stored)
}

func parseHeader(buf []byte) (header, error) {
	h := header{Ref(buf), binary.BigEndian.Uint32(buf[sha256.Size:]), binary.BigEndian.Uint32(buf[sha256.Size+4:])}
	if h.Size > MaxSize || h.Stored > h.Size {
		return h, Corrupt("an object of %d bytes is stored in %d", h.Size, h.Stored)
	}
	return h, nil
}

func (b Blob) header() header { return header{b.Ref, b.Size, uint32(len(b.Stored))} }

// WriteBlob adds a blob to a stream. The zero Blob ends one.
func WriteBlob(w io.Writer, b Blob) error {
	_, err := w.Write(b.header().appendTo(nil))
	if err == nil {
		_, err = w.Write(b.Stored)
	}
	return err
}

// ReadBlobs verifies and passes on the blobs of a stream, up to its end.
func ReadBlobs(r *bufio.Reader, take func(Blob) error) error {
	for {
		blob, err := readBlob(r)
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			return Corrupt("it is cut short")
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
