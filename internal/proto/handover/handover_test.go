package handover

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNoByteIsLostAcrossPauses(t *testing.T) {
	accepted := make(chan io.ReadWriteCloser, 1)
	redial := func() (io.ReadWriteCloser, error) {
		ours, theirs := net.Pipe()
		accepted <- theirs
		return ours, nil
	}
	first, _ := redial()
	host, guest := Lead(first), Follow(<-accepted, func() (io.ReadWriteCloser, error) { return <-accepted, nil })
	defer host.Close()
	sent := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)

	received := make(chan []byte)
	for _, conn := range []*Conn{host, guest} {
		source := struct{ io.Reader }{bytes.NewReader(sent)}
		go io.CopyBuffer(conn, source, make([]byte, 100)) //nolint:errcheck // the reader checks
		go func() {
			got, _ := io.ReadAll(io.LimitReader(conn, int64(len(sent))))
			go io.Copy(io.Discard, conn) //nolint:errcheck // later pauses need a reader
			received <- got
		}()
	}
	for range 200 {
		require.NoError(t, host.Pause(t.Context(), redial))
	}
	for range 2 {
		assert.True(t, bytes.Equal(sent, <-received))
	}
}

func TestAGuestThatDoesNotFollowLosesItsStream(t *testing.T) {
	ours, theirs := net.Pipe()
	go theirs.Write(endMarker) //nolint:errcheck // the reader checks
	_, err := Lead(ours).Read(make([]byte, 1))
	assert.ErrorContains(t, err, "unasked")

	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, Lead(ours).Pause(ctx, nil), context.DeadlineExceeded)
}

// The guest here is that of the first release, as memory snapshots hold it. These bytes must never change.
func TestTheFramingIsFixed(t *testing.T) {
	exchange := func(guest net.Conn, hears, says string) {
		got := make([]byte, len(hears))
		_, err := io.ReadFull(guest, got)
		assert.NoError(t, err)
		assert.Equal(t, hears, string(got))
		_, _ = io.WriteString(guest, says)
	}
	before, guestBefore := net.Pipe()
	after, guestAfter := net.Pipe()
	go func() {
		exchange(guestBefore, "\x00\x00\x00\x03one"+"\x00\x00\x00\x00", "\x00\x00\x00\x02ab"+"\x00\x00\x00\x00")
		exchange(guestAfter, "\x00\x00\x00\x03two", "\x00\x00\x00\x01c")
		guestAfter.Close()
	}()
	host := Lead(before)
	defer host.Close()
	go func() {
		_, _ = host.Write([]byte("one"))
		assert.NoError(t, host.Pause(t.Context(), func() (io.ReadWriteCloser, error) { return after, nil }))
		_, _ = host.Write([]byte("two"))
	}()
	said, err := io.ReadAll(host)
	require.NoError(t, err)
	assert.Equal(t, "abc", string(said))
}
