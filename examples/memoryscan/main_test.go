package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
)

func TestOnTheTaggedEngine(t *testing.T) {
	var out strings.Builder
	spec := sandbox.Spec{Image: exampletest.Image(t), Limits: sandbox.Limits{Memory: 64 << 20}}
	require.NoError(t, run(t.Context(), exampletest.Config(t), spec, logins{}, &out))
	t.Log(out.String())
	assert.Regexp(t, `^as a plain variable: [1-9]\d*\nas a secret: 0\n$`, out.String())
}
