package printable

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestLine(t *testing.T) {
	assert.Equal(t, `café "x"`, Line(" café \"x\"\n"))
	assert.Equal(t, `a\nb\x1b[2J\xff\u202e`, Line("a\nb\x1b[2J\xff\u202e"))
	assert.Len(t, Line(strings.Repeat("x", 1<<20)), maxLength+len("..."))
}
