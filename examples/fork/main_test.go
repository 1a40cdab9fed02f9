package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/exampletest"
)

func TestOnTheTaggedEngine(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), exampletest.Config(t), exampletest.Image(t), &out))
	assert.Regexp(t, `^- fails\n\* passes, and is kept as snapshot \w{40}\n% fails\n$`, out.String())
}
