package catalog

import (
	"errors"
	"maps"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/objects"
)

// later has a shape that no format of this release has.
const later = `{"version":3,"kind":[],"snapshot":[],"place":[],"expires":[]}`

func assertNewer(t *testing.T, err error) {
	t.Helper()
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.NotErrorIs(t, err, objects.ErrCorrupt)
	assert.Regexp(t, "has format 3, and this release reads up to [12]; upgrade", err)
}

func TestANewerManifestIsNeverDeleted(t *testing.T) {
	c, id := newCatalog(t), idOf([]byte(later))
	own := save(t, c, Snapshot{}, "a")
	require.NoError(t, os.WriteFile(c.ManifestPath(id), []byte(later), 0o600))
	_, _, err := c.Collect(t.Context(), time.Now().Add(time.Hour))
	assertNewer(t, err)
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
		assertNewer(t, tx.Delete(id))
		return tx.deleteOldSave(Head{Snapshot: id}, nil)
	}))
	assert.FileExists(t, c.ManifestPath(id))
	assert.FileExists(t, c.ManifestPath(own.ID))
}

func TestANewerHeadIsNeverReplaced(t *testing.T) {
	c, remote := newCatalog(t), newRemote()
	s := save(t, c, Snapshot{}, "a")
	claim, err := hold(t, c, remote, nil)
	require.NoError(t, err)
	defer claim.Release()
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
		require.NoError(t, errors.Join(tx.Advance(t.Context(), claim, s, nil),
			os.WriteFile(claim.path, []byte(later), 0o600)))
		heads, err := claim.lease.confirm(t.Context())
		before := maps.Clone(remote.files)
		assertNewer(t, tx.syncHead(t.Context(), claim, heads))
		assertNewer(t, tx.Advance(t.Context(), claim, s, nil))
		assertNewer(t, tx.Forget(t.Context(), claim))
		assert.Equal(t, before, remote.files)
		return err
	}))
	_, _, err = c.Collect(t.Context(), time.Now().Add(time.Hour))
	assertNewer(t, err)
	text, err := os.ReadFile(claim.path)
	require.NoError(t, err)
	assert.Equal(t, later, string(text))
}

func TestANewerSharedNameIsLeftAlone(t *testing.T) {
	const dir = "names/in-default/volume-data/"
	const place = dir + "head-0000000000000001-0000000000000001"
	for _, text := range []string{later, `{"version":1,"place":"` + place + `","head":` + later + `}`} {
		c, remote := newCatalog(t), newRemote()
		require.NoError(t, bucket{remote, c}.upload(t.Context(), place, []byte(text)))
		remote.files[place+".1f.tmp"] = []byte("a driver's draft")
		claim, err := hold(t, c, remote, nil)
		require.NoError(t, err)
		require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
			heads, err := claim.lease.confirm(t.Context())
			assertNewer(t, tx.syncHead(t.Context(), claim, heads))
			assertNewer(t, tx.Forget(t.Context(), claim))
			return err
		}))
		claim.Release()
		assert.Len(t, remote.under(dir+"head-"), 2)

		remote.files[dir+"tenure-3"] = []byte("of a later naming")
		claim, err = hold(t, c, remote, nil)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		claim.Release()
	}
}

func TestANewerBucketIsLeftAlone(t *testing.T) {
	c, remote := newCatalog(t), newRemote()
	s := save(t, c, Snapshot{}, "a")
	remote.files["format"] = []byte("sandbox bucket 3\n")
	_, pushErr := pushTo(t, c, s, remote)
	claim, holdErr := hold(t, c, remote, nil)
	claim.Release()
	_, collectErr := c.CollectBucket(t.Context(), remote)
	for _, err := range []error{
		pushErr, holdErr, collectErr, pullFrom(t, c, s, remote),
		c.UpgradeBucket(t.Context(), remote), c.RemoveFromBucket(t.Context(), s.ID, remote),
	} {
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "has format 3, and this release reads up to 2; upgrade")
	}
	assert.Equal(t, map[string][]byte{"format": []byte("sandbox bucket 3\n")}, remote.files)
}

func TestANewerArchiveIsNamed(t *testing.T) {
	assertNewer(t, newCatalog(t).Do(t.Context(), func(tx *Tx) error {
		_, err := tx.Import(t.Context(), strings.NewReader("sandbox snapshot archive 3\nanything"))
		return err
	}))
}
