package relay

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A recorder keeps what is written to it, and the size of each write.
type recorder struct {
	data  []byte
	sizes []int
}

func (r *recorder) Write(p []byte) (int, error) {
	r.data = append(r.data, p...)
	r.sizes = append(r.sizes, len(p))
	return len(p), nil
}

func TestACopysBufferGrowsUpToItsLimit(t *testing.T) {
	want := make([]byte, 4*maxBuffer+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	var got recorder
	n, err := Copy(&got, iotest.DataErrReader(bytes.NewReader(want)))
	require.NoError(t, err)
	assert.EqualValues(t, len(want), n)
	assert.True(t, bytes.Equal(want, got.data))

	got = recorder{}
	_, err = Copy(&got, bytes.NewReader(want))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got.data))
	assert.Equal(t, minBuffer, got.sizes[0])
	assert.Equal(t, maxBuffer, slices.Max(got.sizes))
}

func TestACopyReportsEitherSidesFailure(t *testing.T) {
	cutShort := fmt.Errorf("cut short: %w", io.EOF)
	n, err := Copy(io.Discard, io.MultiReader(strings.NewReader("data"), iotest.ErrReader(cutShort)))
	assert.EqualValues(t, 4, n)
	assert.Equal(t, cutShort, err)

	refused := errors.New("refused")
	reader, writer := io.Pipe()
	reader.CloseWithError(refused)
	_, err = Copy(writer, strings.NewReader("data"))
	assert.Equal(t, refused, err)
}
