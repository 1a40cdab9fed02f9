package catalog

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
)

func TestAStoreIsDueOnlyOnceItHasGrown(t *testing.T) {
	const size = 1 << 20
	c, ctx := newCatalog(t), t.Context()
	assert.False(t, c.IsDue())
	claim, err := c.Take(Volume, "data")
	require.NoError(t, err)
	defer claim.Release()
	var s Snapshot
	collections := 0
	for i := range 30 {
		require.NoError(t, c.Do(ctx, func(tx *Tx) error {
			s = saveNoise(t, tx, s, i, size)
			return tx.Advance(ctx, claim, s, nil)
		}))
		if next := reopen(t, c); next.IsDue() {
			collections++
			require.NoError(t, next.AutoCollect(ctx, time.Time{}, time.Second))
		}
		assert.Less(t, c.takeInventory().Bytes, int64(minGrowth+2*size))
	}
	assert.Equal(t, 3, collections)
	require.NoError(t, pullFrom(t, newCatalog(t), s, pushed(t, c, s)), "the last save is whole")
}

func pushed(t *testing.T, c *Catalog, s Snapshot) *fakeRemote {
	remote := newRemote()
	mustPush(t, c, s, remote)
	return remote
}

func TestARemovalMakesAStoreDue(t *testing.T) {
	c := newCatalog(t)
	s := save(t, c, Snapshot{}, "a")
	c.writeHint(tallyFile, tally{Left: c.takeInventory()})
	assert.False(t, c.IsDue())
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) error { return tx.Delete(s.ID) }))
	assert.True(t, c.IsDue())
}

func TestABusyStoreIsNotWaitedForAgainAtOnce(t *testing.T) {
	c := newCatalog(t)
	require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
		saveNoise(t, tx, Snapshot{}, 0, minGrowth)
		require.True(t, c.IsDue())
		return c.AutoCollect(t.Context(), time.Time{}, 500*time.Millisecond)
	}))
	assert.False(t, c.IsDue())
}

// Each session lasts until the next has begun, or has been kept waiting.
func TestSessionsThatOverlapDoNotKeepACollectionOut(t *testing.T) {
	c := newCatalog(t)
	require.NoError(t, c.Init())
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	var relay sync.WaitGroup
	defer relay.Wait()
	defer stop()
	current, err := c.objects.Begin(ctx)
	require.NoError(t, err)
	relay.Go(func() {
		for current != nil {
			timeout := time.AfterFunc(50*time.Millisecond, current.Close)
			next, _ := c.objects.Begin(ctx) // it fails once the test has ended
			if timeout.Stop() {
				current.Close()
			}
			current = next
			time.Sleep(time.Millisecond)
		}
	})
	_, _, err = c.Collect(ctx, time.Time{})
	assert.NoError(t, err)
}

func TestOnlyTheLatestIdleCheckoutsStay(t *testing.T) {
	c, ctx := newCatalog(t), t.Context()
	var trees []objects.Ref
	var s Snapshot
	for i := range 6 {
		s = save(t, c, s, fmt.Sprint(i))
		require.NoError(t, c.Do(ctx, func(tx *Tx) error {
			// This file compresses well, so its checkouts are far larger than the store.
			b := tx.NewBuilder()
			require.NoError(t, b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}))
			require.NoError(t, b.Entry(provider.Entry{Path: "large"}))
			require.NoError(t, b.Data(bytes.Repeat([]byte{1}, minCheckoutRoom/3)))
			root, err := tx.Finish(b, s.Root)
			require.NoError(t, err)
			s.Root = root
			_, err = tx.Record(s.Manifest, nil)
			require.NoError(t, err)
			held, err := tx.Hold(ctx, root)
			require.NoError(t, err)
			if i == 0 {
				t.Cleanup(held.Close)
			} else {
				held.Close()
			}
			trees = append(trees, root)
			used := time.Now().Add(time.Duration(i-10) * time.Minute)
			require.NoError(t, os.Mkdir(c.checkout(root), 0o700))
			return os.Chtimes(c.checkout(root), used, used)
		}))
	}
	_, _, err := c.Collect(ctx, time.Time{})
	require.NoError(t, err)
	var left []int
	for i, ref := range trees {
		if _, err := os.Stat(c.checkout(ref)); err == nil {
			left = append(left, i)
		}
	}
	assert.Equal(t, []int{0, 4, 5}, left, "the one in use, and the newest")
}

func TestNameInReversesFileName(t *testing.T) {
	for _, name := range []string{"default", "Team.A_b-1", "a._B."} {
		assert.Equal(t, name, NameIn("in", FileName("in", name)))
	}
	assert.Empty(t, NameIn("in", "lost+found"))
}
