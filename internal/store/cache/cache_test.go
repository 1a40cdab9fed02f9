package cache

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

func TestTrimTakesTheOldestThatNothingHolds(t *testing.T) {
	dirs := provider.Dirs{Cache: t.TempDir(), Work: t.TempDir()}
	layers, snapshot := filepath.Join(dirs.Cache, "images", "layers"), filepath.Join(t.TempDir(), "manifest")
	require.NoError(t, os.WriteFile(snapshot, nil, 0o600))
	require.NoError(t, Hold(t.Context(), dirs, filepath.Join(layers, "a")))
	require.NoError(t, Share(t.Context(), dirs, snapshot))
	require.NoError(t, Hold(t.Context(), dirs, filepath.Join(layers, "b")))
	for i, name := range []string{"a", "b", "c", "d", "e"} {
		dir := filepath.Join(layers, name)
		require.NoError(t, os.MkdirAll(dir, 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), make([]byte, 1<<20), 0o600))
		require.NoError(t, os.Chtimes(dir, time.Time{}, time.Unix(int64(i+1), 0)))
	}
	left := func(limit int64) (names string) {
		_, err := Trim(t.Context(), dirs.Cache, limit)
		require.NoError(t, err)
		entries, err := os.ReadDir(layers)
		require.NoError(t, err)
		for _, entry := range entries {
			names += entry.Name()
		}
		return names
	}
	assert.Equal(t, "abcde", left(6<<20))
	assert.Equal(t, "abe", left(7<<19))
	assert.Equal(t, "ab", left(1))
	require.NoError(t, os.Remove(dirs.Work))
	assert.Equal(t, "a", left(1), "the snapshot outlives its sandbox")
	require.NoError(t, os.Remove(snapshot))
	assert.Empty(t, left(1))
	holds, err := os.ReadDir(filepath.Join(dirs.Cache, holdsDir))
	require.NoError(t, err)
	assert.Empty(t, holds)
}

// The fixture must never be regenerated.
func TestAHoldOfVersion1IsRead(t *testing.T) {
	witness, entries, err := readHold(filepath.Join("testdata", "v1", "hold"))
	require.NoError(t, err)
	assert.Equal(t, "/witness", witness)
	assert.Equal(t, []string{"/cache/a", "/cache/b", "/cache/c"}, entries)
}

func TestANewerHoldStopsATrim(t *testing.T) {
	dirs := provider.Dirs{Cache: t.TempDir(), Work: t.TempDir()}
	layer, hold := filepath.Join(dirs.Cache, "images", "layers", "a"), holdPath(dirs.Cache, "other")
	require.NoError(t, os.MkdirAll(layer, 0o700))
	require.NoError(t, Hold(t.Context(), dirs))
	require.NoError(t, os.WriteFile(hold, []byte("sandbox hold 2\x00anything"), 0o600))
	_, err := Trim(t.Context(), dirs.Cache, 0)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, `"sandbox hold 2", and this version reads "sandbox hold 1"; upgrade`)
	assert.FileExists(t, hold)
	assert.DirExists(t, layer)
}

func TestWhatANearSideSentGoesAfterAWeekHoweverMuchRoomThereIs(t *testing.T) {
	cacheDir := t.TempDir()
	chunks := filepath.Join(cacheDir, "remote", "chunks")
	require.NoError(t, os.MkdirAll(chunks, 0o700))
	for name, days := range map[string]int{"old": 8, "recent": 6} {
		require.NoError(t, os.WriteFile(filepath.Join(chunks, name), nil, 0o600))
		require.NoError(t, os.Chtimes(filepath.Join(chunks, name), time.Time{}, time.Now().AddDate(0, 0, -days)))
	}
	_, err := Trim(t.Context(), cacheDir, DefaultLimit)
	require.NoError(t, err)
	assert.NoFileExists(t, filepath.Join(chunks, "old"))
	assert.FileExists(t, filepath.Join(chunks, "recent"))
}
