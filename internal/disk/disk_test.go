//go:build linux

package disk

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testenv"
)

func needFormatter(t *testing.T) {
	testenv.NeedRoot(t)
	if _, err := Formatter(); err != nil {
		testenv.Skip(t, "%v", err)
	}
}

func TestImagesThatShareLayersShareDisks(t *testing.T) {
	needFormatter(t)
	cache := t.TempDir()
	var layers []string // topmost first
	for range 127 {
		layers = append(layers, t.TempDir())
	}
	tall, err := FromLayers(t.Context(), layers, cache)
	require.NoError(t, err)
	total := 0
	for _, disk := range tall {
		total += disk.Count
	}
	assert.Equal(t, []int{12, 127}, []int{len(tall), total})

	short, err := FromLayers(t.Context(), append([]string{t.TempDir()}, layers[127-8:]...), cache)
	require.NoError(t, err)
	require.Len(t, short, 8)
	assert.Equal(t, tall[:7], short[:7])
}

func TestADirectorysDiskFollowsItsChanges(t *testing.T) {
	needFormatter(t)
	cache, dir := t.TempDir(), t.TempDir()
	path := func() string {
		disks, err := FromDir(t.Context(), dir, cache)
		require.NoError(t, err)
		return disks[0].Path
	}
	first := path()
	assert.Equal(t, first, path())
	require.NoError(t, os.WriteFile(filepath.Join(dir, "new"), nil, 0o644))
	assert.NotEqual(t, first, path())
	assert.NoFileExists(t, first)
}

func TestTemplatesAreBounded(t *testing.T) {
	needFormatter(t)
	cache, work := t.TempDir(), t.TempDir()
	for i := range int64(maxTemplates + 4) {
		require.NoError(t, Create(t.Context(), filepath.Join(work, fmt.Sprint(i)), 1<<20+i, cache))
	}
	kept, err := os.ReadDir(filepath.Join(cache, "disks"))
	require.NoError(t, err)
	assert.Len(t, kept, maxTemplates)
}
