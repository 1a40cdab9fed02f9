package catalog

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

func recordLoose(t *testing.T, tx *Tx, file string) Snapshot {
	s, err := tx.RecordLoose(Manifest{Kind: provider.Directory, Root: plant(t, tx, Snapshot{}.Root, file)}, nil)
	require.NoError(t, err)
	return s
}

// survivors are the files that a collection leaves among the manifests, while none is past its retention.
func survivors(t *testing.T, c *Catalog) (names []string) {
	_, _, err := c.Collect(t.Context(), time.Time{})
	require.NoError(t, err)
	entries, err := os.ReadDir(filepath.Join(c.dir, manifestsDir))
	require.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func TestASaveThatWasCutShortIsCollected(t *testing.T) {
	c := newCatalog(t)
	claim, err := c.Take(Volume, "data")
	require.NoError(t, err)
	defer claim.Release()
	var last Snapshot
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
		last = recordLoose(t, tx, "last")
		require.NoError(t, tx.Advance(t.Context(), claim, last, nil))
		recordLoose(t, tx, "never named")
		tx.markLoose(idOf([]byte("never written")))
		return nil
	}))
	assert.Equal(t, []string{last.ID + manifestSuffix}, survivors(t, c))
}

// The move is cut short by a directory in the place of the manifest that it is to delete.
func TestASaveThatANameWasLeavingIsCollected(t *testing.T) {
	for name, leave := range map[string]func(*testing.T, *Tx, *NameLock) (left []string){
		"for the next": func(t *testing.T, tx *Tx, claim *NameLock) []string {
			next := recordLoose(t, tx, "next")
			require.NoError(t, tx.Advance(t.Context(), claim, next, nil))
			return []string{next.ID + manifestSuffix}
		},
		"for good": func(t *testing.T, tx *Tx, claim *NameLock) []string {
			require.Error(t, tx.Forget(t.Context(), claim))
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCatalog(t)
			claim, err := c.Take(Volume, "data")
			require.NoError(t, err)
			defer claim.Release()
			var left []string
			require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
				old := recordLoose(t, tx, "old")
				require.NoError(t, tx.Advance(t.Context(), claim, old, nil))
				require.NoError(t, os.Remove(c.ManifestPath(old.ID)))
				require.NoError(t, os.MkdirAll(filepath.Join(c.ManifestPath(old.ID), "full"), 0o700))
				left = leave(t, tx, claim)
				require.NoError(t, os.RemoveAll(c.ManifestPath(old.ID)))
				return os.WriteFile(c.ManifestPath(old.ID), old.Text, 0o600)
			}))
			assert.Equal(t, left, survivors(t, c))
		})
	}
}

func TestALooseSnapshotThatIsWantedStays(t *testing.T) {
	for name, want := range map[string]func(*testing.T, *Tx, Snapshot) error{
		"kept":   func(_ *testing.T, tx *Tx, s Snapshot) error { return tx.Keep(s.ID) },
		"pinned": func(_ *testing.T, tx *Tx, s Snapshot) error { return tx.SetPinned(s.ID, true) },
		"used": func(_ *testing.T, tx *Tx, s Snapshot) error {
			_, err := tx.Use(s.ID)
			return err
		},
		"imported": func(t *testing.T, tx *Tx, s Snapshot) error {
			var archive bytes.Buffer
			require.NoError(t, tx.Export(t.Context(), s, &archive))
			_, err := tx.Import(t.Context(), &archive)
			return err
		},
		"pulled": func(t *testing.T, tx *Tx, s Snapshot) error {
			remote := newRemote()
			_, err := tx.Push(t.Context(), s, remote)
			require.NoError(t, err)
			_, err = tx.Pull(t.Context(), s.ID, remote)
			return err
		},
		"still a name's": func(t *testing.T, tx *Tx, s Snapshot) error {
			claim, err := tx.Take(Volume, "data")
			require.NoError(t, err)
			defer claim.Release()
			defer tx.markLoose(s.ID)
			return tx.Advance(t.Context(), claim, s, nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCatalog(t)
			var s Snapshot
			require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
				s = recordLoose(t, tx, "a")
				return want(t, tx, s)
			}))
			assert.Contains(t, survivors(t, c), s.ID+manifestSuffix)
		})
	}
}
