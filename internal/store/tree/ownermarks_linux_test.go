package tree

import (
	"io/fs"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

func TestOwnersComeBackFromMarks(t *testing.T) {
	modified := time.Unix(1e9, 5)
	entries := []provider.Entry{
		{Path: ".", Mode: fs.ModeDir | 0o755, UID: 1, GID: 2, ModTime: modified},
		{Path: "fifo", Mode: fs.ModeNamedPipe | 0o600, GID: 3, ModTime: modified},
		{Path: "file", Mode: 0o400, UID: 1<<32 - 2, GID: 4, ModTime: modified},
		{Path: "forged", Mode: 0o600, ModTime: modified, Xattrs: map[string][]byte{OwnerAttribute: []byte("7:7")}},
		{
			Path: "link", Mode: fs.ModeSymlink | 0o777, Target: "file",
			UID: 1<<32 - 2, GID: MaxMarkedGID, ModTime: modified,
		},
	}
	dir := t.TempDir()
	require.NoError(t, Extract(dir, ExtractOptions{MarkOwners: true}, func(w provider.TreeWriter) error {
		for _, e := range entries {
			require.NoError(t, w.Entry(e))
		}
		return nil
	}))

	for range 2 { // reading a link must not change its mark
		found := map[string]provider.Entry{}
		require.NoError(t, (&Walker{OwnerMarks: true}).WalkDir(t.Context(), dir, Rewrite(nil, func(e *provider.Entry) bool {
			found[e.Path] = *e
			return false
		})))
		for _, want := range entries {
			got := found[want.Path]
			assert.True(t, modified.Equal(got.ModTime), want.Path)
			assert.Empty(t, got.Xattrs, want.Path)
			if want.Path == "forged" {
				assert.NotEqualValues(t, 7, got.UID)
				continue
			}
			assert.Equal(t, [2]uint32{want.UID, want.GID}, [2]uint32{got.UID, got.GID}, want.Path)
		}
	}
}
