package snapshot_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gocloud.dev/blob/fileblob"

	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/snapshot/cloud"
)

// The files in testdata/v1 must never be regenerated.
const (
	firstOfV1  snapshot.ID = "f3f9c5964bbd048821c9e356b5f5208d85412e14"
	secondOfV1 snapshot.ID = "eaee3327a28f53dd690f181dd2e57de1dbdbf93f"

	// dummyKey is all zeros.
	dummyKey = "AGE-SECRET-KEY-1QQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQ8H00W3"
)

// A transcript holds entries, data as strings, and the sizes of holes.
type transcript []any

func (t *transcript) Entry(e provider.Entry) error { *t = append(*t, e); return nil }
func (t *transcript) Data(p []byte) error          { *t = append(*t, string(p)); return nil }
func (t *transcript) Hole(size int64) error        { *t = append(*t, size); return nil }

func filesOfV1(id snapshot.ID) transcript {
	when := time.Unix(1_700_000_000, 5)
	files := transcript{
		provider.Entry{Path: ".", Mode: fs.ModeDir | 0o755, ModTime: when},
		provider.Entry{Path: "d", Mode: fs.ModeDir | fs.ModeSetgid | 0o750, UID: 1, GID: 2, ModTime: when},
		provider.Entry{
			Path: "d/compressed\xff", Mode: 0o644, ModTime: when, Xattrs: map[string][]byte{"user.note": []byte("kept")},
		},
		strings.Repeat("again and ", 1000),
		provider.Entry{Path: "device", Mode: fs.ModeDevice | fs.ModeCharDevice | 0o600, Major: 3, Minor: 4, ModTime: when},
		provider.Entry{Path: "holes", Mode: 0o600, ModTime: when}, "start", int64(1 << 20), "end",
		provider.Entry{Path: "link", Mode: fs.ModeSymlink | 0o777, Target: "../away", ModTime: when},
		provider.Entry{Path: "same", SameAs: "holes"},
	}
	if id == secondOfV1 {
		files = append(files, provider.Entry{Path: "second", Mode: 0o755, ModTime: when}, "added")
	}
	return files
}

func copyOfV1(t *testing.T, name string) string {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(filepath.Join("testdata/v1", name))))
	return dir
}

func (s store) requireHoldsV1(id snapshot.ID) {
	s.Helper()
	var got transcript
	require.NoError(s, handle.Value(s.Store).Do(s.Context(), func(tx *catalog.Tx) error {
		found, err := tx.Load(string(id))
		if err != nil {
			return err
		}
		return tx.WriteTree(s.Context(), found.Root, "", &got)
	}))
	require.Equal(s, filesOfV1(id), got)
}

func bucketIn(t *testing.T, dir string) snapshot.Remote {
	bucket, err := fileblob.OpenBucket(dir, &fileblob.Options{NoTempDir: true, Metadata: fileblob.MetadataDontWrite})
	require.NoError(t, err)
	t.Cleanup(func() { bucket.Close() })
	return cloud.Remote(bucket)
}

func (s store) shareVolume(remote snapshot.Remote) *catalog.NameLock {
	c := handle.Value(s.Store)
	claim, err := c.Take(catalog.Volume, "data")
	require.NoError(s, err)
	s.Cleanup(claim.Release)
	sharing := catalog.Sharing{Remote: remote, Namespace: "default", LeaseTime: time.Hour}
	require.NoError(s, c.Share(s.Context(), claim, sharing, false))
	return claim
}

func TestAStoreOfVersion1(t *testing.T) {
	s := openStore(t, copyOfV1(t, "store"), snapshot.Options{Key: dummyKey, Retention: time.Nanosecond})
	assert.Empty(t, s.collect().Expired)
	list, err := s.List(t.Context())
	require.NoError(t, err)
	require.Len(t, list, 2)
	first, second := list[0], list[1]
	assert.Equal(t, []any{firstOfV1, snapshot.Directory, true, map[string]string{"is": "first"}},
		[]any{first.ID, first.Kind, first.Pinned, first.Labels})
	assert.Equal(t, []any{firstOfV1, "volume data", int64(7), int64(10_021)},
		[]any{second.Parent, second.Owner, second.Files, second.Size})
	s.requireHoldsV1(firstOfV1)
	s.requireHoldsV1(secondOfV1)

	sent, err := s.Push(t.Context(), secondOfV1, bucketIn(t, copyOfV1(t, "bucket")))
	require.NoError(t, err)
	assert.Zero(t, sent, "it knows what it has pushed")
}

func TestAnArchiveOfVersion1(t *testing.T) {
	archive, err := os.Open("testdata/v1/archive")
	require.NoError(t, err)
	defer archive.Close()
	s := newStore(t, snapshot.Options{})
	id, err := s.Import(t.Context(), archive)
	require.NoError(t, err)
	require.Equal(t, firstOfV1, id)
	s.requireHoldsV1(id)
}

func TestABucketOfVersion1IsCollectedOnlyOnceItIsUpgraded(t *testing.T) {
	ctx, dir := t.Context(), copyOfV1(t, "bucket")
	s, remote := newStore(t, snapshot.Options{Key: dummyKey}), bucketIn(t, dir)
	collect := func() snapshot.RemoteCollected {
		collected, err := s.CollectRemote(ctx, remote)
		require.NoError(t, err)
		return collected
	}
	assert.Zero(t, collect())
	assert.ErrorIs(t, s.RemoveRemote(ctx, secondOfV1, remote), snapshot.ErrInUse, "a volume has it")

	c := handle.Value(s.Store)
	claim, err := c.Take(catalog.Volume, "data")
	require.NoError(t, err)
	defer claim.Release()
	sharing := catalog.Sharing{Remote: remote, Namespace: "default", LeaseTime: time.Hour}
	require.NoError(t, c.Share(ctx, claim, sharing, true))
	require.NoError(t, c.Do(ctx, func(tx *catalog.Tx) error { return tx.Forget(ctx, claim) }))
	assert.Equal(t, snapshot.RemoteCollected{Withheld: 1}, collect(), "the first release could reuse it at any time")

	require.NoError(t, s.UpgradeRemote(ctx, remote))
	format, err := os.ReadFile(filepath.Join(dir, "format"))
	require.NoError(t, err)
	assert.Equal(t, "sandbox bucket 2\n", string(format))
	assert.Equal(t, snapshot.RemoteCollected{Bundles: 1}, collect())
	require.NoError(t, s.Pull(ctx, firstOfV1, remote))
	s.requireHoldsV1(firstOfV1)
}

func TestABucketOfVersion1(t *testing.T) {
	s, remote := newStore(t, snapshot.Options{Key: dummyKey}), bucketIn(t, copyOfV1(t, "bucket"))
	head, err := s.shareVolume(remote).Head()
	require.NoError(t, err)
	assert.Equal(t, []string{string(secondOfV1), `{"kept":true}`}, []string{head.Snapshot, string(head.Settings)})
	s.requireHoldsV1(secondOfV1)
	sent, err := s.Push(t.Context(), secondOfV1, remote)
	require.NoError(t, err)
	assert.Zero(t, sent, "the lists were read")
	require.NoError(t, s.Pull(t.Context(), firstOfV1, remote))
	s.requireHoldsV1(firstOfV1)
}
