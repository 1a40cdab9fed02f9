package cache

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTrimKeepsTheAgentsAndKernelsInUseAndTheNewest(t *testing.T) {
	for _, kind := range []string{"agents", "kernels"} {
		cacheDir := t.TempDir()
		dir := filepath.Join(cacheDir, kind)
		require.NoError(t, os.Mkdir(dir, 0o700))
		for i, name := range []string{"a", "b", "c", "d", "e", "f", "g"} {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
			require.NoError(t, os.Chtimes(filepath.Join(dir, name), time.Time{}, time.Unix(int64(i+10), 0)))
		}
		oldest := filepath.Join(dir, "a")
		require.NoError(t, Use(cacheDir, oldest))
		require.NoError(t, os.Chtimes(useLockPath(cacheDir, oldest), time.Time{}, time.Unix(1, 0)))
		left := func(limit int64) (names string) {
			_, err := Trim(t.Context(), cacheDir, limit)
			require.NoError(t, err)
			entries, err := os.ReadDir(dir)
			require.NoError(t, err)
			for _, entry := range entries {
				names += entry.Name()
			}
			return names
		}
		assert.True(t, IsDue(cacheDir))
		assert.Equal(t, "adefg", left(1<<30))
		assert.False(t, IsDue(cacheDir))
		assert.Equal(t, "a", left(1))

		require.NoError(t, inUse.locks[useLockPath(cacheDir, oldest)].Close(), "as when its process ends")
		assert.Empty(t, left(1))
	}
}
