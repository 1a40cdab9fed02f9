package cache

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAResultIsForgottenWhenItsFilesChange(t *testing.T) {
	cache, binary := t.TempDir(), filepath.Join(t.TempDir(), "binary")
	slot := func() ProbeSlot[string] { return ProbeSlotFor[string](cache, "engine", nil, binary) }
	require.NoError(t, slot().Store("it hangs"))
	result, known := slot().Load()
	assert.Equal(t, []any{"it hangs", true}, []any{result, known})

	require.NoError(t, os.WriteFile(binary, nil, 0o755))
	result, known = slot().Load()
	assert.Equal(t, []any{"", false}, []any{result, known})
}
