package hostfs

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRemoveAllCopesWithAGuestsTree(t *testing.T) {
	top, outside := filepath.Join(t.TempDir(), "top"), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(outside, "canary"), nil, 0o644))
	require.NoError(t, os.Mkdir(top, 0o755))
	dir, err := os.OpenRoot(top)
	require.NoError(t, err)
	for range 3000 { // far past the longest path
		require.NoError(t, dir.Mkdir("d", 0o755))
		require.NoError(t, dir.Symlink(outside, "link"))
		next, err := dir.OpenRoot("d")
		require.NoError(t, err)
		require.NoError(t, dir.Chmod(".", 0))
		dir.Close()
		dir = next
	}
	dir.Close()
	require.NoError(t, RemoveAll(top))
	assert.NoDirExists(t, top)
	assert.FileExists(t, filepath.Join(outside, "canary"))
}

func TestAStampWithNoTimeToTrustNeverSettles(t *testing.T) {
	assert.False(t, Stamp{}.SettledBy(time.Now()))
	assert.True(t, Stamp{Changed: 1}.SettledBy(time.Now()))
}

func TestOpenRootRefusesALinkThatHasAppeared(t *testing.T) {
	top, err := Resolve(t.TempDir())
	require.NoError(t, err)
	require.NoError(t, os.MkdirAll(filepath.Join(top, "real", "sub"), 0o755))
	require.NoError(t, os.Symlink("real", filepath.Join(top, "link")))

	root, err := OpenRoot(filepath.Join(top, "real", "sub"))
	require.NoError(t, err)
	root.Close()
	_, err = OpenRoot(filepath.Join(top, "link", "sub"))
	assert.ErrorContains(t, err, "was replaced")
}
