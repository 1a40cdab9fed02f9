//go:build linux

package pipering

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func newPipe(t *testing.T, capacity int) (*os.File, *Writer) {
	var ends [2]int
	require.NoError(t, unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK))
	_, err := unix.FcntlInt(uintptr(ends[1]), unix.F_SETPIPE_SZ, capacity)
	require.NoError(t, err)
	return wrap(t, ends)
}

func wrap(t *testing.T, ends [2]int) (*os.File, *Writer) {
	r, w := os.NewFile(uintptr(ends[0]), "reader"), NewWriter(os.NewFile(uintptr(ends[1]), "writer"))
	t.Cleanup(func() {
		r.Close()
		w.Close()
	})
	return r, w
}

func randomBytes(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// checkLaggingReader reads in small pieces, which keeps the pipe full. The ring then comes closest to unread pages.
func checkLaggingReader(t *testing.T, r *os.File, w *Writer) {
	want := randomBytes(3 * ringSize)
	go func() {
		defer w.Close()
		random := rand.New(rand.NewPCG(1, 2))
		for rest := want; len(rest) > 0; {
			data := bytes.Clone(rest[:min(len(rest), 1+random.IntN(MinLent<<random.IntN(6)))])
			cut := random.IntN(len(data))
			assert.NoError(t, w.WriteParts([][]byte{data[:cut], nil, data[cut:]}))
			clear(data) // the caller may reuse its buffer at once
			rest = rest[len(data):]
		}
	}()
	var got bytes.Buffer
	_, err := io.CopyBuffer(struct{ io.Writer }{&got}, struct{ io.Reader }{r}, make([]byte, 500))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got.Bytes()))
}

func TestUnreadBytesAreNeverOverwritten(t *testing.T) {
	for _, capacity := range []int{os.Getpagesize(), 64 << 10, MaxPipeSize} {
		r, w := newPipe(t, capacity)
		checkLaggingReader(t, r, w)
	}
}

func TestALargerPipeGetsOrdinaryWrites(t *testing.T) {
	r, w := newPipe(t, MaxPipeSize)
	if _, err := unix.FcntlInt(r.Fd(), unix.F_SETPIPE_SZ, 2*MaxPipeSize); err != nil {
		t.Skip("only a privileged process may have so large a pipe:", err)
	}
	checkLaggingReader(t, r, w)
}

func TestASocketGetsOrdinaryWrites(t *testing.T) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	r, w := wrap(t, ends)
	checkLaggingReader(t, r, w)
}

func TestOnlyLargeWritesNeedARing(t *testing.T) {
	_, w := newPipe(t, MaxPipeSize)
	_, err := w.Write(make([]byte, MinLent-1))
	require.NoError(t, err)
	assert.Nil(t, w.ring)
	_, err = w.Write(make([]byte, MinLent))
	require.NoError(t, err)
	assert.Equal(t, MinLent, w.next)
}

func TestAWriteWaitsForTheReaderOrForClose(t *testing.T) {
	r, w := newPipe(t, MaxPipeSize)
	want, ended := randomBytes(8*ringSize), make(chan error)
	go func() {
		_, err := w.Write(want)
		ended <- err
	}()
	got := make([]byte, len(want)/2)
	_, err := io.ReadFull(r, got)
	require.NoError(t, err)
	assert.True(t, bytes.HasPrefix(want, got))
	require.NoError(t, w.Close())
	assert.Error(t, <-ended)
}

func TestAWriteFailsOnceTheReaderHasGone(t *testing.T) {
	r, w := newPipe(t, MaxPipeSize)
	r.Close()
	_, err := w.Write(make([]byte, MinLent))
	assert.ErrorIs(t, err, unix.EPIPE)
}
