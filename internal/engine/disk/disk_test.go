//go:build linux

package disk

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func newPacker(t *testing.T) Packer {
	testenv.NeedRoot(t)
	if _, err := Formatter(); err != nil {
		testenv.Skip(t, "%v", err)
	}
	supervisor, err := agent.Locate(t.Context(), "", testenv.CacheDir(t))
	require.NoError(t, err)
	return Packer{Dirs: provider.Dirs{Cache: t.TempDir(), Work: t.TempDir()}, Agent: supervisor, Privileged: true}
}

func TestADiskHoldsOnlyItsOwnTree(t *testing.T) {
	p, dir := newPacker(t), t.TempDir()
	mounted := filepath.Join(dir, "mounted")
	require.NoError(t, os.Mkdir(mounted, 0o755))
	require.NoError(t, syscall.Mount("tmpfs", mounted, "tmpfs", 0, ""))
	defer syscall.Unmount(mounted, syscall.MNT_DETACH) //nolint:errcheck // the clean-up would fail too
	require.NoError(t, os.WriteFile(filepath.Join(mounted, "file"), []byte("from another mount"), 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "lost+found"), []byte("from the tree"), 0o600))

	disks, err := p.FromDir(t.Context(), dir)
	require.NoError(t, err)
	image, err := os.ReadFile(disks[0].Path)
	require.NoError(t, err)
	assert.True(t, bytes.Contains(image, []byte("from the tree")))
	assert.False(t, bytes.Contains(image, []byte("from another mount")))
}

func TestImagesThatShareLayersShareDisks(t *testing.T) {
	p := newPacker(t)
	var layers []string // topmost first
	for range 127 {
		layers = append(layers, t.TempDir())
	}
	tall, err := p.FromLayers(t.Context(), layers)
	require.NoError(t, err)
	total := 0
	for _, disk := range tall {
		total += disk.Count
	}
	assert.Equal(t, []int{12, 127}, []int{len(tall), total})

	short, err := p.FromLayers(t.Context(), append([]string{t.TempDir()}, layers[127-8:]...))
	require.NoError(t, err)
	require.Len(t, short, 8)
	assert.Equal(t, tall[:7], short[:7])
}

func TestADirectorysDiskFollowsItsChanges(t *testing.T) {
	p, dir := newPacker(t), t.TempDir()
	path := func() string {
		disks, err := p.FromDir(t.Context(), dir)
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
	cache, work := newPacker(t).Dirs.Cache, t.TempDir()
	for i := range int64(maxTemplates + 4) {
		require.NoError(t, Create(t.Context(), filepath.Join(work, fmt.Sprint(i)), 1<<20+i, cache))
	}
	kept, err := os.ReadDir(filepath.Join(cache, "disks"))
	require.NoError(t, err)
	assert.Len(t, kept, maxTemplates)
}

// A memory snapshot needs the very disks that it was taken over, so a later release must find them.
func TestADiskKeepsItsName(t *testing.T) {
	p := Packer{Dirs: provider.Dirs{Cache: "/cache"}}
	assert.Equal(t, "/cache/images/disks/1-ba7816bf8f01cfea414140de5dae2223", p.path("abc"))
}
