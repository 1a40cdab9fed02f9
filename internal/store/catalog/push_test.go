package catalog

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
)

// plant makes a tree of the base's files and some more, each of which holds its name.
func plant(t *testing.T, tx *Tx, base objects.Ref, names ...string) objects.Ref {
	b := tx.NewBuilder()
	require.NoError(t, b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}))
	for _, name := range names {
		require.NoError(t, errors.Join(b.Entry(provider.Entry{Path: name}), b.Data([]byte(name))))
	}
	root, err := tx.Finish(b, base)
	require.NoError(t, err)
	return root
}

func save(t *testing.T, c *Catalog, base Snapshot, names ...string) (s Snapshot) {
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) (err error) {
		s, err = tx.Record(Manifest{Kind: provider.Directory, Root: plant(t, tx, base.Root, names...)}, nil)
		return err
	}))
	return s
}

func pushTo(t *testing.T, c *Catalog, s Snapshot, remote Remote) (sent int64, err error) {
	err = c.Do(t.Context(), func(tx *Tx) error {
		sent, err = tx.Push(t.Context(), s, remote)
		return err
	})
	return sent, err
}

// mustPush returns how many objects it sent.
func mustPush(t *testing.T, c *Catalog, s Snapshot, remote *fakeRemote) (sent int) {
	remote.calls, remote.listed = nil, 0
	_, err := pushTo(t, c, s, remote)
	require.NoError(t, err)
	for _, call := range remote.calls {
		var bundle string
		if _, err := fmt.Sscanf(call, "put bundles/%s", &bundle); err == nil {
			sent += len(c.known.get(bundle))
		}
	}
	return sent
}

func pullFrom(t *testing.T, c *Catalog, s Snapshot, remote *fakeRemote) error {
	remote.calls, remote.listed = nil, 0
	return c.Do(t.Context(), func(tx *Tx) error {
		_, err := tx.Pull(t.Context(), s.ID, remote)
		return err
	})
}

func reopen(t *testing.T, c *Catalog) *Catalog {
	again, err := New(c.dir, Options{Key: sharedKey.String()})
	require.NoError(t, err)
	return again
}

func TestABucketsHistoryCostsNothing(t *testing.T) {
	remote, here, there := newRemote(), newCatalog(t), newCatalog(t)
	for range 5000 {
		bundle := randomName() + "/" + randomName()
		remote.files[remoteBundles+bundle], remote.files[remoteLists+bundle] = []byte("another's"), []byte("another's")
	}
	first := save(t, here, Snapshot{}, "a", "b", "c")
	assert.Equal(t, 5, mustPush(t, here, first, remote), "the files, the directory and the top")
	assert.Len(t, remote.calls, 8)
	require.NoError(t, pullFrom(t, there, first, remote))
	assert.Len(t, remote.calls, 4)
	assert.Zero(t, remote.listed)

	second := save(t, there, first, "d")
	assert.Equal(t, 3, mustPush(t, reopen(t, there), second, remote), "only the change, from a process that did not pull")
	assert.Len(t, remote.calls, 9)
	assert.Equal(t, 1, remote.listed)
	require.NoError(t, pullFrom(t, here, second, remote))
	assert.Len(t, remote.calls, 4)
	require.NoError(t, pullFrom(t, here, second, remote))
	assert.Len(t, remote.calls, 2, "the format and the cover")
}

func TestALineageKeepsToFewShelves(t *testing.T) {
	remote, c := newRemote(), newCatalog(t)
	var s Snapshot
	for i := range 10 {
		s = save(t, c, s, fmt.Sprint("kept-", i))
		mustPush(t, c, s, remote)
	}
	assert.Equal(t, 1, remote.count("list bundles/"))
	shelf := path.Dir(remote.under(remoteBundles)[0])
	for range shelfSize {
		remote.files[shelf+"/"+randomName()] = []byte("a fork's")
	}
	for i := range 3 {
		s = save(t, c, s, fmt.Sprint("later-", i))
		assert.Equal(t, 3, mustPush(t, c, s, remote))
	}
	assert.Equal(t, 2, remote.count("list bundles/"))
	assert.Len(t, remote.under(shelf), 10+shelfSize)
	require.NoError(t, pullFrom(t, newCatalog(t), s, remote))
}

func TestWhatIsKnownOfABucketIsChecked(t *testing.T) {
	remote, other, c := newRemote(), newRemote(), newCatalog(t)
	s := save(t, c, Snapshot{}, "a")
	assert.Equal(t, 3, mustPush(t, c, s, remote))
	assert.Equal(t, 3, mustPush(t, c, s, other))
	assert.Zero(t, mustPush(t, c, s, remote))

	delete(remote.files, remote.under(remoteBundles)[0])
	assert.ErrorIs(t, pullFrom(t, newCatalog(t), s, remote), objects.ErrCorrupt)
	assert.Equal(t, 3, mustPush(t, c, s, remote))
	for _, name := range remote.under(remoteContents) {
		remote.files[name] = other.files[other.under(remoteContents)[0]]
	}
	require.NoError(t, pullFrom(t, newCatalog(t), s, remote), "a list only spares work")

	files, err := os.ReadDir(c.known.dir)
	require.NoError(t, err)
	for _, file := range files {
		require.NoError(t, os.Truncate(c.known.path(bundleOf(file)), 64))
	}
	assert.Equal(t, 3, mustPush(t, reopen(t, c), s, remote))
}

func TestAPushUnderANewKeyDrawsOnNoOldBundle(t *testing.T) {
	before, err := New(t.TempDir(), Options{})
	require.NoError(t, err)
	remote, first := newRemote(), save(t, before, Snapshot{}, "old")
	mustPush(t, before, first, remote)

	after := reopen(t, before)
	second := save(t, after, first, "new")
	mustPush(t, after, second, remote)
	require.NoError(t, pullFrom(t, newCatalog(t), second, remote))
}

func TestAPullTakesOnlyTheBundlesThatItLacks(t *testing.T) {
	remote, here, there := newRemote(), newCatalog(t), newCatalog(t)
	first := save(t, here, Snapshot{}, "a", "b")
	second := save(t, here, first, "c")
	mustPush(t, here, first, remote)
	mustPush(t, here, second, remote)
	save(t, there, Snapshot{}, "a", "b", "own")
	require.NoError(t, pullFrom(t, there, second, remote))
	assert.Equal(t, 1, remote.count("get bundles/"))
	require.NoError(t, pullFrom(t, there, first, remote), "it has a part of that bundle")
	assert.Equal(t, 1, remote.count("get bundles/"))
}

func TestACollectionForgetsTheBundlesOfWhatHasGone(t *testing.T) {
	remote, c := newRemote(), newCatalog(t)
	gone, kept := save(t, c, Snapshot{}, "a"), save(t, c, Snapshot{}, "b")
	mustPush(t, c, gone, remote)
	mustPush(t, c, kept, remote)
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) error { return tx.Delete(gone.ID) }))
	_, _, err := c.Collect(t.Context(), time.Time{})
	require.NoError(t, err)
	files, err := os.ReadDir(c.known.dir)
	require.NoError(t, err)
	assert.Len(t, files, 1)
	assert.Zero(t, mustPush(t, c, kept, remote))
}

func TestWhatIsExportedCanBeImported(t *testing.T) {
	roomy, here, there := newCatalog(t), newCatalog(t), newCatalog(t)
	here.limits.Bytes, there.limits.Bytes = 3<<20, 3<<20
	var s Snapshot
	export := func(c *Catalog) (archive *bytes.Buffer, err error) {
		archive = new(bytes.Buffer)
		return archive, c.Do(t.Context(), func(tx *Tx) error { return tx.Export(t.Context(), s, archive) })
	}
	take := func(archive *bytes.Buffer) error {
		return there.Do(t.Context(), func(tx *Tx) error {
			_, err := tx.Import(t.Context(), archive)
			return err
		})
	}
	require.NoError(t, here.Do(t.Context(), func(tx *Tx) (err error) {
		m := Manifest{Kind: provider.Filesystem}
		for i := range byte(4) {
			b := tx.NewBuilder()
			require.NoError(t, errors.Join(b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}),
				b.Entry(provider.Entry{Path: "f"}), b.Data(bytes.Repeat([]byte{i}, 2<<20))))
			ref, err := tx.Finish(b, objects.Ref{})
			require.NoError(t, err)
			m.Mounts = append(m.Mounts, Mount{Path: fmt.Sprint("/", i), Tree: ref})
		}
		s, err = tx.Record(m, nil)
		return err
	}))
	archive, err := export(here)
	require.NoError(t, err)
	require.NoError(t, take(archive), "each tree has the limit to itself")

	s, there.limits.Entries = save(t, roomy, Snapshot{}, "a", "b", "c"), 4
	archive, err = export(roomy)
	require.NoError(t, err)
	assert.ErrorContains(t, take(archive), "an archive may hold 4 chunks and directories")
	roomy.limits.Entries = 4
	_, err = export(roomy)
	assert.ErrorIs(t, err, provider.ErrLimit)
}
