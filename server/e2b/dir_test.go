package e2b

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/catalog"
)

func TestNamesFollowTheLibrarysRules(t *testing.T) {
	assert.Equal(t, catalog.MaxMounts, maxMounts)
	for _, name := range []string{"a", "Ab.c_D-9", "a..B", strings.Repeat("x", 64)} {
		assert.Regexp(t, volumeName, name)
		require.NoError(t, catalog.CheckName(name))
		assert.Equal(t, catalog.FileName("of", name), fileName("of", name), "stored files keep their names")
	}
	for _, name := range []string{"", ".a", "-a", "a/b", "é", "a\n", strings.Repeat("x", 65)} {
		assert.NotRegexp(t, volumeName, name)
		assert.Error(t, catalog.CheckName(name))
	}
}

func TestTheDirectoryIsForOneServerAndNothingElse(t *testing.T) {
	path := t.TempDir()
	require.NoError(t, os.Chmod(path, 0o755))
	dir, err := openRecordDir(path)
	require.NoError(t, err)
	if runtime.GOOS != "windows" {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, fs.FileMode(0o700), info.Mode().Perm())
	}
	_, err = openRecordDir(path)
	require.ErrorIs(t, err, sandbox.ErrInUse)
	require.NoError(t, dir.close())
	dir, err = openRecordDir(path)
	require.NoError(t, err)
	require.NoError(t, dir.close())

	format := filepath.Join(path, formatFile)
	require.NoError(t, os.WriteFile(format, []byte("sandbox e2b 2\n"), 0o600))
	_, err = openRecordDir(path)
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.NoError(t, os.Rename(format, filepath.Join(path, "notes")))
	_, err = openRecordDir(path)
	assert.ErrorContains(t, err, "already holds other files")
}
