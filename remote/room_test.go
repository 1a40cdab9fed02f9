package remote

import (
	"bytes"
	"io"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox/provider"
)

func TestTheFarSideCannotSendWithoutEnd(t *testing.T) {
	space := roomFor(1000, 48)
	for _, want := range []error{nil, nil, provider.ErrLimit} {
		_, err := io.ReadAll(space.reader(bytes.NewReader(make([]byte, 1024))))
		assert.ErrorIs(t, err, want)
	}
	assert.EqualValues(t, int64(math.MaxInt64), *roomForMemory(0), "a sandbox with no limit has none here")
}
