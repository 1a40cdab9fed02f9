package cache

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSweepTakesOnlyWhatIsAbandoned(t *testing.T) {
	cache, longAgo := t.TempDir(), time.Now().Add(-time.Hour)
	abandoned := filepath.Join(cache, draftsDir, "abandoned")
	require.NoError(t, InDraft(cache, func(inUse string) error {
		require.NoError(t, os.MkdirAll(filepath.Join(abandoned, "half"), 0o700))
		require.NoError(t, os.Chtimes(abandoned, longAgo, longAgo))
		require.NoError(t, os.Chtimes(inUse, longAgo, longAgo))
		require.NoError(t, SweepDrafts(cache))
		assert.DirExists(t, inUse)
		return nil
	}))
	left, err := os.ReadDir(filepath.Join(cache, draftsDir))
	require.NoError(t, err)
	assert.Empty(t, left)
}
