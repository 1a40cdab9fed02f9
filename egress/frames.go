package egress

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash"
	"hash/crc32"
	"io"

	"github.com/sandbox/sandbox/internal/text/redact"
)

var errFrameChecksum = errors.New("a frame of the event stream has a wrong checksum")

// A frameMasker masks a stream of [eventStreamType]. It passes on each frame as soon as that has ended, with the
// checksum of what the guest gets: the client would refuse the server's, which also says something about the secret.
type frameMasker struct {
	from  io.Reader
	forms redact.Set
	// frame yields the rest of the current frame. It is nil between frames.
	frame io.Reader
}

func (m *frameMasker) Read(p []byte) (int, error) {
	for {
		if m.frame == nil {
			if err := m.startFrame(); err != nil {
				return 0, err
			}
		}
		n, err := m.frame.Read(p)
		if errors.Is(err, io.EOF) {
			m.frame, err = nil, nil
		}
		if n > 0 || err != nil || len(p) == 0 {
			return n, err
		}
	}
}

// startFrame sets m.frame. If no frame follows, the rest of the stream is masked as any other is.
func (m *frameMasker) startFrame() error {
	prelude := make([]byte, preludeBytes)
	if _, err := io.ReadFull(m.from, prelude); err != nil {
		return err
	}
	whole := io.MultiReader(bytes.NewReader(prelude), m.from)
	length := int64(binary.BigEndian.Uint32(prelude))
	lengths, checksum := prelude[:preludeBytes-checksumBytes], prelude[preludeBytes-checksumBytes:]
	if length < preludeBytes+checksumBytes || crc32.ChecksumIEEE(lengths) != binary.BigEndian.Uint32(checksum) {
		m.frame = m.forms.Reader(whole, redact.Lines)
		return nil
	}
	received, passed := crc32.NewIEEE(), crc32.NewIEEE()
	content := io.TeeReader(&exactReader{whole, length - checksumBytes}, received)
	// The checksum is verified before the tail is released, in case a forged frame ends inside a secret.
	verified := thenRead(content, func() ([]byte, error) { return nil, m.verify(received) })
	masked := io.TeeReader(m.forms.Reader(verified, redact.Lines), passed)
	m.frame = thenRead(masked, func() ([]byte, error) { return passed.Sum(nil), nil })
	return nil
}

// verify reads the checksum that ends a frame.
func (m *frameMasker) verify(received hash.Hash32) error {
	var checksum [checksumBytes]byte
	if _, err := io.ReadFull(m.from, checksum[:]); err != nil {
		return io.ErrUnexpectedEOF
	}
	if binary.BigEndian.Uint32(checksum[:]) != received.Sum32() {
		return errFrameChecksum
	}
	return nil
}

// thenRead yields r, and then the result of end, which it calls when r has ended.
func thenRead(r io.Reader, end func() ([]byte, error)) io.Reader {
	return io.MultiReader(r, &lazyReader{decode: func(io.Reader) (io.Reader, error) {
		data, err := end()
		return bytes.NewReader(data), err
	}})
}
