package decode

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTextIsTheSameHoweverItWasSaved(t *testing.T) {
	for _, saved := range []string{"é\n", "\ufeffé\n", "\xff\xfe\xe9\x00\n\x00", "\xfe\xff\x00\xe9\x00\n"} {
		assert.Equal(t, "é\n", Text([]byte(saved)), "%q", saved)
	}
	assert.Equal(t, "\xe9", Text([]byte("\xe9")))
	assert.Empty(t, Text(nil))
}
