//go:build linux

package intercept

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func tallyOf(t *testing.T, dir string) tally {
	top, err := os.Open(dir)
	require.NoError(t, err)
	defer top.Close()
	found, err := measureTree(int(top.Fd()))
	require.NoError(t, err)
	return found
}

func TestEachNameIsCountedOnceInATreeOfAnyShape(t *testing.T) {
	const wide, deep = 150, 300
	top := t.TempDir()
	for i := range wide { // more than one read of the directory returns
		name := filepath.Join(top, fmt.Sprint(strings.Repeat("n", 100), i))
		require.NoError(t, os.Mkdir(name, 0o700))
		require.NoError(t, os.WriteFile(name+".empty", nil, 0o600))
		require.NoError(t, os.Symlink("/", filepath.Join(name, "link")))
	}
	root, err := os.OpenRoot(top)
	require.NoError(t, err)
	for range deep { // its path is longer than the kernel takes
		name := strings.Repeat("d", 50)
		require.NoError(t, root.Mkdir(name, 0o700))
		inner, err := root.OpenRoot(name)
		require.NoError(t, err)
		root.Close()
		root = inner
	}
	root.Close()

	found := tallyOf(t, top)
	assert.EqualValues(t, 3*wide+deep, found.names)
	assert.GreaterOrEqual(t, found.bytes, found.names*blockSize, "an empty file is not free")
}

func TestHardLinksShareTheirCostAndHolesHaveNone(t *testing.T) {
	top := t.TempDir()
	first := filepath.Join(top, "first")
	require.NoError(t, os.WriteFile(first, make([]byte, 1<<20), 0o600))
	require.NoError(t, os.Truncate(first, 1<<30))
	require.NoError(t, os.Link(first, filepath.Join(top, "second")))
	assert.InDelta(t, 1<<20, tallyOf(t, top).bytes, 64<<10)
}

func TestWriteCost(t *testing.T) {
	whole := &file{stat: unix.Statx_t{Size: 5000, Blocks: 16}}
	sparse := &file{stat: unix.Statx_t{Size: 1 << 30}}
	assert.Zero(t, whole.writeCost(0, 2*blockSize), "its blocks are there already")
	assert.EqualValues(t, blockSize, whole.writeCost(5000, blockSize))
	assert.EqualValues(t, 2*blockSize, sparse.writeCost(blockSize-1, 2))
	assert.Zero(t, sparse.writeCost(1, 0))
	assert.EqualValues(t, maxOffset, sparse.writeCost(1<<64-1, 1<<64-1), "the sum does not overflow")
}
