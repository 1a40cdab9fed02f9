//go:build linux

package imagegofer

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"net"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/sys/localsock"
	"github.com/sandbox/sandbox/provider"
)

const (
	pagesName = "pages.img"
	pages     = "0123456789"
)

// openPages opens the one file of an image.
func openPages(name string) (*io.SectionReader, error) {
	if name != pagesName {
		return nil, fs.ErrNotExist
	}
	return io.NewSectionReader(bytes.NewReader([]byte(pages)), 0, int64(len(pages))), nil
}

// A writtenImage has the files that a server has created, by name.
type writtenImage map[string]*writtenFile

type writtenFile struct {
	bytes.Buffer
	isClosed bool
}

func (f *writtenFile) Close() error {
	f.isClosed = true
	return nil
}

func (m writtenImage) create(name string) (io.WriteCloser, error) {
	m[name] = new(writtenFile)
	return m[name], nil
}

// encode returns values as they are sent.
func encode(order binary.ByteOrder, values ...any) (data []byte) {
	for _, value := range values {
		data, _ = binary.Append(data, order, value) // each has a fixed size
	}
	return data
}

func toWire(values ...any) []byte { return encode(binary.BigEndian, values...) }

// withText returns a request that is followed by text.
func withText(op operation, file uint32, text string) []byte {
	return toWire(request{Op: op, File: file, Length: uint32(len(text))}, []byte(text))
}

// exchange sends requests to a new server, and returns its answers and its failure.
func exchange(t *testing.T, files Files, requests ...[]byte) ([]byte, error) {
	server, err := Serve(t.TempDir(), files)
	require.NoError(t, err)
	conn, err := localsock.Dial(t.Context(), filepath.Join(server.Dir, socketFile))
	require.NoError(t, err)
	defer conn.Close()
	go func() { // the server may hang up first, which fails any of these calls
		_, _ = conn.Write(slices.Concat(requests...))
		_ = conn.CloseWrite()
	}()
	answers, _ := io.ReadAll(conn)
	err = server.Close()
	assert.NoDirExists(t, server.Dir)
	return answers, err
}

func TestAServerReadsFiles(t *testing.T) {
	answers, err := exchange(t, Reading(openPages),
		withText(opOpen, 0, "absent.img"), withText(opOpen, 0, pagesName), toWire(request{opRead, 0, 7, 3}))
	require.NoError(t, err)
	assert.Equal(t, toWire(int64(-1), int64(len(pages)), []byte("789")), answers)
}

func TestAServerWritesFiles(t *testing.T) {
	image := writtenImage{}
	_, err := exchange(t, Writing(image.create, 1<<20),
		withText(opCreate, 0, "a.img"), withText(opCreate, 0, "b.img"),
		withText(opAppend, 1, "one"), withText(opAppend, 0, "two"), withText(opAppend, 1, "three"),
		withText(opFinish, 1, ""))
	require.NoError(t, err)
	assert.Equal(t, "two", image["a.img"].String())
	assert.Equal(t, "onethree", image["b.img"].String())
	assert.False(t, image["a.img"].isClosed, "a hang-up must not pass for the file's end")
	assert.True(t, image["b.img"].isClosed)
}

func TestAServerRefusesWhatBreaksTheProtocol(t *testing.T) {
	create := withText(opCreate, 0, "a.img")
	var tooMany [][]byte
	for i := range maxFiles + 1 {
		tooMany = append(tooMany, withText(opCreate, 0, string(rune('a'+i))+".img"))
	}
	for name, requests := range map[string][][]byte{
		"a path":                  {withText(opCreate, 0, "../a.img")},
		"runsc's options":         {withText(opCreate, 0, optionsFile)},
		"a name twice":            {create, create},
		"too many files":          tooMany,
		"a read in a write":       {withText(opOpen, 0, pagesName)},
		"an unknown file":         {withText(opAppend, 0, "x")},
		"a write after the end":   {create, withText(opFinish, 0, ""), withText(opAppend, 0, "x")},
		"a transfer that is long": {create, toWire(request{Op: opAppend, Length: maxTransfer + 1})},
	} {
		_, err := exchange(t, Files{Create: writtenImage{}.create}, requests...)
		assert.ErrorIs(t, err, errProtocol, name)
	}
}

// A failingReader gives some bytes that it has not verified, and fails.
type failingReader struct{ err error }

func (r failingReader) ReadAt(p []byte, _ int64) (int, error) { return copy(p, "x"), r.err }

func TestAReadThatFailsSendsNothing(t *testing.T) {
	for _, failure := range []error{errors.New("damaged"), io.ErrUnexpectedEOF, &net.OpError{Err: io.EOF}} {
		open := func(string) (*io.SectionReader, error) { return io.NewSectionReader(failingReader{failure}, 0, 9), nil }
		answers, err := exchange(t, Reading(open), withText(opOpen, 0, pagesName), toWire(request{opRead, 0, 0, 2}))
		assert.ErrorIs(t, err, failure)
		assert.Equal(t, toWire(int64(9)), answers)
	}
}

func TestAKernelCannotReadForEver(t *testing.T) {
	reads := bytes.Repeat(toWire(request{opRead, 0, 0, 1}), 1000)
	_, err := exchange(t, Reading(openPages), withText(opOpen, 0, pagesName), reads)
	assert.ErrorIs(t, err, errReadTooOften)
}

func TestAKernelCannotWriteForEver(t *testing.T) {
	const maxSize = 64 << 10
	for _, size := range []int{0, maxSize / 4} {
		image := writtenImage{}
		text := string(make([]byte, size))
		writes := bytes.Repeat(slices.Concat(withText(opAppend, 0, text), withText(opAppend, 1, text)), 10)
		_, err := exchange(t, Writing(image.create, maxSize),
			withText(opCreate, 0, "a.img"), withText(opCreate, 0, "b.img"), writes)
		assert.ErrorIs(t, err, provider.ErrLimit)
		assert.LessOrEqual(t, image["a.img"].Len()+image["b.img"].Len(), maxSize)
	}
}

func TestAServerThatNobodyUsesCloses(t *testing.T) {
	server, err := Serve(t.TempDir(), Files{})
	require.NoError(t, err)
	assert.NoError(t, server.Close())
	assert.NoError(t, server.Close())
}

func FuzzGoferRequests(f *testing.F) {
	f.Add(slices.Concat(withText(opOpen, 0, pagesName), toWire(request{opRead, 0, 2, 8})))
	f.Add(slices.Concat(withText(opCreate, 0, "a.img"), withText(opAppend, 0, "x"), withText(opFinish, 0, "")))
	f.Fuzz(func(t *testing.T, requests []byte) {
		image := writtenImage{}
		_, _ = exchange(t, Files{Open: openPages, Create: image.create}, requests)
		assert.LessOrEqual(t, len(image), maxFiles)
		for name := range image {
			assert.Equal(t, filepath.Base(name), name)
			assert.Equal(t, ".img", filepath.Ext(name))
		}
	})
}
