package wire

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnUnwrappedCauseArrivesUnwrapped(t *testing.T) {
	for _, cause := range causes {
		assert.Equal(t, cause.err, describeFailure(cause.err, nil).asError(nil), cause.name)
	}
}
