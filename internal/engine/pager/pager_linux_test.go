package pager

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	testSize = 16 * blockSize

	ioctlAPI       = 0xc018aa3f
	ioctlRegister  = 0xc020aa00
	featureRemoval = 1 << 3
	modeMissing    = 1
)

// A monitor plays Firecracker's part, with memory of this process.
type monitor struct {
	*testing.T
	*Pager
	fd     userfault
	memory []byte
}

// newMonitor registers its memory, and starts a pager that serves image.
func newMonitor(t *testing.T, image io.ReaderAt) *monitor {
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|unix.O_NONBLOCK, 0, 0)
	if errno != 0 {
		t.Skip("this user has no userfaultfd: ", errno)
	}
	memory, err := unix.Mmap(-1, 0, testSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	m := &monitor{T: t, fd: userfault(fd), memory: memory}
	require.NoError(t, m.fd.ioctl(ioctlAPI, &[5]uint64{0xaa, featureRemoval}))
	require.NoError(t, m.fd.ioctl(ioctlRegister, &[5]uint64{m.regions()[0].Address, testSize, modeMissing}))
	t.Cleanup(func() { unix.Close(int(fd)) })
	m.Pager = connect(t, image, m.regions(), int(fd))
	return m
}

// regions describes the memory as two halves.
func (m *monitor) regions() []region {
	const half = testSize / 2
	address := uint64(uintptr(unsafe.Pointer(&m.memory[0])))
	return []region{{address, half, 0, pageSize}, {address + half, half, half, pageSize}}
}

// connect starts a pager, and sends it regions and fds.
func connect(t *testing.T, image io.ReaderAt, regions []region, fds ...int) *Pager {
	address := &net.UnixAddr{Name: filepath.Join(t.TempDir(), "s"), Net: "unix"}
	listener, err := net.ListenUnix("unix", address)
	require.NoError(t, err)
	p := Start(listener, io.NewSectionReader(image, 0, testSize), func() {
		if closer, ok := image.(io.Closer); ok {
			closer.Close()
		}
	})
	t.Cleanup(p.Close)
	conn, err := net.DialUnix("unix", nil, address)
	require.NoError(t, err)
	defer conn.Close()
	text, err := json.Marshal(regions)
	require.NoError(t, err)
	_, _, err = conn.WriteMsgUnix(text, unix.UnixRights(fds...), nil)
	require.NoError(t, err)
	return p
}

// read has the kernel touch the memory, since a goroutine that faulted would hold up the garbage collector.
func (m *monitor) read(offset, size int) []byte {
	fd, err := unix.MemfdCreate("copy", unix.MFD_CLOEXEC)
	assert.NoError(m, err)
	defer unix.Close(fd)
	_, writeErr := unix.Write(fd, m.memory[offset:][:size])
	data := make([]byte, size)
	_, readErr := unix.Pread(fd, data, 0)
	assert.NoError(m, errors.Join(writeErr, readErr))
	return data
}

func (m *monitor) discard(offset, size int) {
	assert.NoError(m, unix.Madvise(m.memory[offset:][:size], unix.MADV_DONTNEED))
}

func (m *monitor) fillAll() {
	m.Fill(testSize)
	<-m.Stopped()
	require.NoError(m, m.Err())
}

// testImage is random, but for some zeros.
func testImage() []byte {
	image := make([]byte, testSize)
	rand.Read(image)
	clear(image[3*blockSize+pageSize : 5*blockSize])
	return image
}

func TestOnlyWhatIsTouchedIsReadUntilTheFill(t *testing.T) {
	image := testImage()
	m := newMonitor(t, bytes.NewReader(image))
	for _, offset := range []int{100, 4 * blockSize, testSize - 10} {
		assert.Equal(t, image[offset:][:10], m.read(offset, 10))
	}
	m.fillAll()
	assert.EqualValues(t, 3*blockSize/pageSize, m.Demanded())
	assert.True(t, bytes.Equal(image, m.read(0, testSize)))
	m.discard(0, testSize) // which would hang if the memory were still registered
	assert.Equal(t, zeroBlock[:], m.read(0, blockSize))
}

func TestWhatWasRemovedReadsAsZeros(t *testing.T) {
	image, page := testImage(), int(pageSize)
	m := newMonitor(t, bytes.NewReader(bytes.Clone(image)))
	m.read(0, 1)
	for _, offset := range []int{0, blockSize + page, testSize/2 - page} { // loaded, not loaded, and across regions
		m.discard(offset, 2*page)
		clear(image[offset:][:2*page])
	}
	assert.True(t, bytes.Equal(image[:2*blockSize], m.read(0, 2*blockSize)))
	m.fillAll()
	assert.True(t, bytes.Equal(image, m.read(0, testSize)))
}

func TestRemovalsMayRaceWithTheFill(t *testing.T) {
	for range 50 {
		image, page := testImage(), int(pageSize)
		m := newMonitor(t, bytes.NewReader(bytes.Clone(image)))
		m.read(0, 1)
		m.Fill(testSize)
		for offset := testSize - page; offset > 0; offset -= 3 * page {
			m.discard(offset, page)
			clear(image[offset:][:page])
		}
		m.fillAll()
		require.True(t, bytes.Equal(image, m.read(0, testSize)))
	}
}

var errDamage = errors.New("damage")

// A damagedImage cannot read its second block.
type damagedImage []byte

func (d damagedImage) ReadAt(p []byte, offset int64) (int, error) {
	n := copy(p, d[offset:])
	if offset == blockSize {
		return 0, errDamage
	}
	return n, nil
}

func TestADamagedPageIsNeverSupplied(t *testing.T) {
	image := testImage()
	m := newMonitor(t, damagedImage(image))
	m.Fill(testSize)
	<-m.Done()
	require.ErrorIs(t, m.Err(), errDamage)
	assert.True(t, IsReadError(m.Err()))
	assert.Equal(t, image[testSize-10:], m.read(testSize-10, 10), "the guest can still write out its files")

	touched := make(chan []byte)
	go func() { touched <- m.read(blockSize, 10) }()
	<-m.Stopped()
	select {
	case <-touched:
		t.Fatal("the damaged page was read")
	case <-time.After(100 * time.Millisecond):
	}
	require.NoError(t, m.fd.unregister(m.regions()[0].Address, testSize))
	assert.Equal(t, make([]byte, 10), <-touched)
}

// A stalledImage reports each read, which then waits until the image is closed.
type stalledImage struct{ reading, closed chan struct{} }

func (s stalledImage) ReadAt([]byte, int64) (int, error) {
	s.reading <- struct{}{}
	<-s.closed
	return 0, os.ErrClosed
}

func (s stalledImage) Close() error {
	close(s.closed)
	return nil
}

func TestCloseDoesNotWaitForARead(t *testing.T) {
	image := stalledImage{make(chan struct{}), make(chan struct{})}
	m := newMonitor(t, image)
	m.Fill(testSize)
	<-image.reading
	m.Close()
	assert.ErrorIs(t, m.Err(), net.ErrClosed)
}

func TestAMalformedHandshakeIsRefused(t *testing.T) {
	m := newMonitor(t, bytes.NewReader(testImage()))
	fd := int(m.fd)
	refused := func(regions []region, fds ...int) {
		t.Helper()
		p := connect(t, bytes.NewReader(nil), regions, fds...)
		<-p.Stopped()
		assert.ErrorIs(t, p.Err(), errHandshake)
	}
	refused(m.regions())
	refused(m.regions(), int(os.Stdin.Fd()))
	refused(nil, fd)
	refused(m.regions()[:1], fd)
	for _, change := range []func(*region){
		func(r *region) { r.Size += pageSize },
		func(r *region) { r.Offset = 0 },
		func(r *region) { r.Address++ },
		func(r *region) { r.Address = -pageSize },
		func(r *region) { r.PageSize = 2 << 20 },
	} {
		regions := m.regions()
		change(&regions[1])
		refused(regions, fd)
	}
}

func TestAFloodOfEventsStopsThePager(t *testing.T) {
	m := newMonitor(t, bytes.NewReader(testImage()))
	for range eventsPerPage {
		m.discard(0, testSize)
	}
	<-m.Stopped()
	assert.ErrorIs(t, m.Err(), errFlood)
}

func TestAUserfaultThatBlocksStopsThePager(t *testing.T) {
	m := newMonitor(t, bytes.NewReader(testImage()))
	require.NoError(t, unix.SetNonblock(int(m.fd), false))
	<-m.Stopped()
	assert.ErrorContains(t, m.Err(), "block")
}

func TestABlockedReadIsInterrupted(t *testing.T) {
	m := newMonitor(t, bytes.NewReader(testImage()))
	m.Close()
	require.NoError(t, unix.SetNonblock(int(m.fd), false))
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	stop, err := interruptOnCancel(ctx, m.fd)
	require.NoError(t, err)
	defer stop()
	n, err := unix.Read(int(m.fd), make([]byte, eventSize))
	assert.NoError(t, err)
	assert.Zero(t, n)
}
