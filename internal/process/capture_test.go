package process

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCaptureKeepsBothEnds(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	for range 2000 {
		size, stream := 1+random.IntN(40), make([]byte, random.IntN(200))
		_, _ = source.Read(stream)
		c := newCapture(size)
		for chunk := range slices.Chunk(stream, 1+random.IntN(50)) {
			_, _ = c.Write(chunk)
		}
		want := stream
		if len(stream) > size {
			want = slices.Concat(stream[:size/2], stream[len(stream)-(size-size/2):])
		}
		kept, dropped := c.finish()
		require.Equal(t, string(want), string(kept))
		require.EqualValues(t, len(stream)-len(want), dropped)
	}
}
