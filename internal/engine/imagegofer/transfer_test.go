//go:build linux

package imagegofer

import (
	"bytes"
	"encoding/binary"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/sys/localsock"
)

// newFile returns a gofer's side of the file pagesName at a new server. The kernel has shared one file, of eight dots.
func newFile(t *testing.T, op operation, files Files) *imageFile {
	server, err := Serve(t.TempDir(), files)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	conn, err := localsock.Dial(t.Context(), filepath.Join(server.Dir, socketFile))
	require.NoError(t, err)
	defer conn.Close()
	socket, err := conn.File()
	require.NoError(t, err)
	t.Cleanup(func() { socket.Close() })

	shared, err := os.CreateTemp(t.TempDir(), "shared")
	require.NoError(t, err)
	t.Cleanup(func() { shared.Close() })
	_, err = shared.WriteString("........")
	require.NoError(t, err)

	g := &gofer{server: socket, shared: []*os.File{shared}}
	size, err := g.askLocked(request{Op: op, Length: uint32(len(pagesName))}, []byte(pagesName))
	require.NoError(t, err)
	return &imageFile{gofer: g, size: size, buffer: make([]byte, maxTransfer)}
}

func toWindow(values ...any) []byte { return encode(binary.NativeEndian, values...) }

var (
	twoReads = toWindow(readHeader{},
		readTransfer{ID: 1, Offset: 1, Spans: 2}, span{4, 6}, span{0, 1},
		readTransfer{ID: 2, Offset: 9, Spans: 1}, span{6, 8})
	lastWrite = toWindow(writeHeader{IsFinished: 1}, writeTransfer{ID: 1, Spans: 2}, span{0, 2}, span{5, 8})
)

func TestAReadFillsItsSpansUpToTheEnd(t *testing.T) {
	f := newFile(t, opOpen, Reading(openPages))
	answer, _, err := f.read(bytes.NewReader(twoReads), 2)
	require.NoError(t, err)
	assert.Equal(t, toWindow(uint64(0), completion{1, 3, 0}, completion{2, 1, endOfFile}), answer)
	filled, err := os.ReadFile(f.shared[0].Name())
	require.NoError(t, err)
	assert.Equal(t, "3...129.", string(filled))
}

func TestAWriteJoinsItsSpans(t *testing.T) {
	image := writtenImage{}
	t.Cleanup(func() { assert.Equal(t, ".....", image[pagesName].String()) }) // once the server has ended
	answer, _, err := newFile(t, opCreate, Files{Create: image.create}).write(bytes.NewReader(lastWrite), 1)
	require.NoError(t, err)
	assert.Equal(t, toWindow(uint64(0), completion{1, 5, 0}), answer)
}

func TestSpansAreBounded(t *testing.T) {
	for _, spans := range [][]span{
		{{-1, 1}}, {{2, 1}}, {{0, math.MaxInt64}}, {{0, maxTransfer}, {0, 1}}, make([]span, maxRanges+1),
	} {
		_, _, err := readSpans(bytes.NewReader(toWindow(spans)), uint32(len(spans)))
		assert.ErrorIs(t, err, errMalformed, spans)
	}
}

// FuzzGoferBatches checks that no batch crashes the gofer, or has it break the server's protocol.
func FuzzGoferBatches(f *testing.F) {
	f.Add(twoReads, uint32(2))
	f.Add(lastWrite, uint32(1))
	f.Fuzz(func(t *testing.T, batch []byte, count uint32) {
		reader := newFile(t, opOpen, Reading(openPages))
		writer := newFile(t, opCreate, Files{Create: writtenImage{}.create})
		for _, handle := range []batchHandler{reader.read, writer.write} {
			if answer, answered, err := handle(bytes.NewReader(batch), count); err == nil {
				assert.Equal(t, count, answered)
				assert.LessOrEqual(t, len(answer), windowSize-windowHeader)
			}
		}
	})
}
