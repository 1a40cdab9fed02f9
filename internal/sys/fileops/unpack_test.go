package fileops

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

func archiveOf(t testing.TB, headers ...tar.Header) []byte {
	t.Helper()
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, header := range headers {
		require.NoError(t, w.WriteHeader(&header))
		_, err := w.Write(bytes.Repeat([]byte("x"), int(header.Size)))
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return buf.Bytes()
}

// unpackBesideCanary unpacks into a new directory, and checks that its
// surroundings stay as they were.
func unpackBesideCanary(t *testing.T, archive []byte) (dir string, err error) {
	t.Helper()
	outer := t.TempDir()
	dir = filepath.Join(outer, "root")
	require.NoError(t, os.Mkdir(dir, 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(outer, "canary"), []byte("alive"), 0o600))
	root, err := os.OpenRoot(dir)
	require.NoError(t, err)
	defer root.Close()

	unpackErr := Files{FS: Root{root}, Dir: "."}.UnpackWithin(t.Context(), ".", bytes.NewReader(archive), 1<<20)

	entries, err := os.ReadDir(outer)
	require.NoError(t, err)
	require.Len(t, entries, 2)
	canary, err := os.ReadFile(filepath.Join(outer, "canary"))
	require.NoError(t, err)
	require.Equal(t, "alive", string(canary))
	return dir, unpackErr
}

func TestUnpackRefuses(t *testing.T) {
	up := tar.Header{Typeflag: tar.TypeSymlink, Name: "up", Linkname: ".."}
	for name, headers := range map[string][]tar.Header{
		"a parent path":           {{Name: "../canary", Size: 1}},
		"an absolute path":        {{Name: "/canary", Size: 1}},
		"a file through a link":   {up, {Name: "up/canary", Size: 1}},
		"a mkdir through a link":  {up, {Typeflag: tar.TypeDir, Name: "up/new"}},
		"a hard link out":         {{Typeflag: tar.TypeLink, Name: "l", Linkname: "../canary"}},
		"a hard link through one": {up, {Typeflag: tar.TypeLink, Name: "l", Linkname: "up/canary"}},
		"a device":                {{Typeflag: tar.TypeChar, Name: "null", Devmajor: 1, Devminor: 3}},
		"uncounted parents":       {{Typeflag: tar.TypeDir, Name: "a/b/c"}},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := unpackBesideCanary(t, archiveOf(t, headers...))
			assert.Error(t, err)
		})
	}
}

func TestUnpackIsBounded(t *testing.T) {
	_, err := unpackBesideCanary(t, archiveOf(t, tar.Header{Name: "big", Size: 1 << 20}))
	require.ErrorIs(t, err, provider.ErrLimit)

	empties := make([]tar.Header, 300)
	for i := range empties {
		empties[i].Name = "empty"
	}
	_, err = unpackBesideCanary(t, archiveOf(t, empties...))
	require.ErrorIs(t, err, provider.ErrLimit)
}

func TestUnpackReplacesALinkAndDropsSpecialBits(t *testing.T) {
	dir, err := unpackBesideCanary(t, archiveOf(t,
		tar.Header{Typeflag: tar.TypeSymlink, Name: "f", Linkname: "../canary"},
		tar.Header{Name: "f", Size: 1, Mode: 0o6755},
	))
	require.NoError(t, err)
	info, err := os.Lstat(filepath.Join(dir, "f"))
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o755), info.Mode())
}

func TestATruncatedArchiveLeavesTheOldFile(t *testing.T) {
	whole := archiveOf(t, tar.Header{Name: "f", Size: 3, Mode: 0o644}, tar.Header{Name: "f", Size: 5000, Mode: 0o644})
	dir, err := unpackBesideCanary(t, whole[:4000])
	require.Error(t, err)
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, entries, 1)
	kept, err := os.ReadFile(filepath.Join(dir, "f"))
	require.NoError(t, err)
	assert.Equal(t, "xxx", string(kept))
}

func FuzzUnpack(f *testing.F) {
	f.Add(archiveOf(f, tar.Header{Typeflag: tar.TypeSymlink, Name: "l", Linkname: "."}, tar.Header{Name: "l/f", Size: 1}))
	f.Fuzz(func(t *testing.T, archive []byte) { _, _ = unpackBesideCanary(t, archive) })
}
