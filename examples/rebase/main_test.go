package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
)

func TestOnTheTaggedEngine(t *testing.T) {
	release := func(name string) string {
		return exampletest.Image(t, imagetest.File("etc/os-release", 0o644, "PRETTY_NAME="+name))
	}
	var out strings.Builder
	require.NoError(t, run(t.Context(), exampletest.Config(t), release("old"), release("patched"), &out))
	assert.Equal(t, "built on old\nbuilt on old\nbuilt on patched\n", out.String())
}
