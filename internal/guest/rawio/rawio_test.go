//go:build linux

package rawio

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// An end is one of a pair of sockets.
type end struct {
	*File
	io.Closer
}

func newPair(t *testing.T, kind int) (a, b end) {
	fds, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	open := func(fd int) end {
		socket := os.NewFile(uintptr(fd), "socket")
		t.Cleanup(func() { socket.Close() })
		file, err := New(socket)
		require.NoError(t, err)
		return end{file, socket}
	}
	return open(fds[0]), open(fds[1])
}

func TestAStreamArrivesWholeAndEnds(t *testing.T) {
	a, b := newPair(t, unix.SOCK_STREAM)
	want := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	go func() {
		defer a.Close()
		assert.NoError(t, a.WriteParts([][]byte{want[:1], nil, want[1 : 3<<20], want[3<<20:], nil}))
	}()
	got, err := io.ReadAll(b)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got))
	_, err = b.Write(want)
	assert.ErrorIs(t, err, unix.EPIPE)
}

func TestAnyNumberOfPartsIsOnePacket(t *testing.T) {
	a, b := newPair(t, unix.SOCK_SEQPACKET)
	for _, count := range []int{1, maxParts / 2, maxParts/2 + 1, 3 * maxParts} {
		require.NoError(t, a.WriteParts(slices.Repeat([][]byte{nil, []byte("x")}, count)))
		n, err := b.Read(make([]byte, 4*maxParts))
		require.NoError(t, err)
		assert.Equal(t, count, n)
	}
}

func TestCloseEndsARead(t *testing.T) {
	a, _ := newPair(t, unix.SOCK_STREAM)
	go a.Close()
	_, err := a.Read(make([]byte, 1))
	assert.Error(t, err)
}
