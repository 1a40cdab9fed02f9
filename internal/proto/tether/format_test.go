package tether

import (
	"bytes"
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These are the bytes of version 1, which a later host must speak to this release's Pods. They must never change.
const (
	sessionID = "0123456789abcdef"
	helloOfV1 = "sandbox-tether\n\x01" + sessionID + "\x00\x00\x00\x00\x00\x00\x00\x00"
	dataHi    = "\x01\x00\x00\x00\x00\x00\x00\x00\x02hi"
	readNone  = "\x02\x00\x00\x00\x00\x00\x00\x00\x00"
	end       = "\x03\x00\x00\x00\x00\x00\x00\x00\x00"
)

var helloOfALaterVersion = strings.Replace(helloOfV1, "\x01", "\xff", 1)

func newKnownStream() *Stream {
	s := New()
	copy(s.id[:], sessionID)
	return s
}

// A recording is a connection that plays its bytes, and drops what it is sent.
type recording struct{ io.Reader }

func (recording) Write(p []byte) (int, error) { return len(p), nil }
func (recording) Close() error                { return nil }

func TestAHostSpeaksVersion1(t *testing.T) {
	host := newKnownStream()
	_, _ = host.Write([]byte("hi"))
	host.End()
	near, far := net.Pipe()
	defer far.Close()
	go host.Dial(near) //nolint:errcheck // it ends with the connection
	expect(t, far, helloOfV1)
	go io.WriteString(far, helloOfV1+readNone+dataHi+end) //nolint:errcheck // the reader checks
	expect(t, far, readNone+dataHi+end)
	said, err := io.ReadAll(host)
	require.NoError(t, err)
	assert.Equal(t, "hi", string(said))
}

func TestALinkServesALaterHost(t *testing.T) {
	link := New()
	near, far := net.Pipe()
	defer near.Close()
	go link.Answer(far)                                  //nolint:errcheck // it ends with the connection
	go io.WriteString(near, helloOfALaterVersion+dataHi) //nolint:errcheck // the reader checks
	expect(t, near, helloOfV1+readNone)
	expect(t, link, "hi")
}

func TestAHostRefusesALaterLink(t *testing.T) {
	err := newKnownStream().Dial(recording{strings.NewReader(helloOfALaterVersion)})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "version 255, and this end up to 1; upgrade")
}

func FuzzCarry(f *testing.F) {
	f.Add([]byte(helloOfV1+readNone+dataHi), []byte(helloOfV1+dataHi+end), true)
	f.Add([]byte(helloOfV1+end+dataHi), []byte(helloOfALaterVersion+readNone), false)
	f.Fuzz(func(t *testing.T, first, second []byte, dials bool) {
		s := newKnownStream()
		_, _ = s.Write([]byte("waiting"))
		carry := s.Answer
		if dials {
			carry = s.Dial
		}
		for _, sent := range [][]byte{first, second} {
			err := carry(recording{bytes.NewReader(sent)})
			require.True(t, errors.Is(err, ErrProtocol) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF), "%v",
				err)
		}
		require.LessOrEqual(t, s.inbox.Len(), min(window, len(first)+len(second)))
		require.LessOrEqual(t, s.writtenLocked(), uint64(len("waiting")))
	})
}
