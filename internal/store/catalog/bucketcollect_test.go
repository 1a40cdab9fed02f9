package catalog

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

// A hookedRemote is one machine's way to a shared remote. Its hook may delay or fail each call.
type hookedRemote struct {
	Remote
	hook func(op, name string) error
}

func (r hookedRemote) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	if err := r.hook("get", name); err != nil {
		return nil, err
	}
	return r.Remote.Get(ctx, name)
}

func (r hookedRemote) Put(ctx context.Context, name string, data []byte) error {
	if err := r.hook("put", name); err != nil {
		return err
	}
	return r.Remote.Put(ctx, name, data)
}

func (r hookedRemote) List(ctx context.Context, prefix string) ([]string, error) {
	if err := r.hook("list", prefix); err != nil {
		return nil, err
	}
	return r.Remote.List(ctx, prefix)
}

func (r hookedRemote) Delete(ctx context.Context, name string) error {
	if err := r.hook("delete", name); err != nil {
		return err
	}
	return r.Remote.Delete(ctx, name)
}

// errDied is final, so that no call is made again.
var errDied = fmt.Errorf("the machine has died: %w", ErrWrongKey)

// interrupted runs meanwhile just before the call with the given number, counted from zero. If that
// returns an error, the call and all later ones fail with it.
func interrupted(remote Remote, at int, meanwhile func() error) (_ Remote, wasReached *bool) {
	var mu sync.Mutex
	var failure error
	wasReached = new(bool)
	return hookedRemote{remote, func(string, string) error {
		mu.Lock()
		defer mu.Unlock()
		if at == 0 {
			*wasReached, failure = true, meanwhile()
		}
		at--
		return failure
	}}, wasReached
}

func mustCollect(t *testing.T, c *Catalog, remote Remote) BucketCollected {
	collected, err := c.CollectBucket(t.Context(), remote)
	require.NoError(t, err)
	return collected
}

// named returns the bundles that the covers in a remote name, and those that it has.
func named(t *testing.T, c *Catalog, live *fakeRemote) (needed, present []string) {
	live.mu.Lock()
	remote := &fakeRemote{files: maps.Clone(live.files)}
	live.mu.Unlock()
	for _, cover := range remote.under(remoteCovers) {
		bundles, err := bucket{remote, c}.bundlesOf(t.Context(), strings.TrimPrefix(cover, remoteCovers))
		assert.NoError(t, err)
		needed = append(needed, bundles...)
	}
	for _, name := range remote.under(remoteBundles) {
		present = append(present, strings.TrimPrefix(name, remoteBundles))
	}
	return slices.Compact(slices.Sorted(slices.Values(needed))), present
}

func assertWhole(t *testing.T, c *Catalog, remote *fakeRemote, msgAndArgs ...any) {
	t.Helper()
	needed, present := named(t, c, remote)
	assert.Subset(t, present, needed, msgAndArgs...)
}

// assertEndsClean checks that a collection on the next day leaves what the covers need, and nothing else.
func assertEndsClean(t *testing.T, c *Catalog, remote *fakeRemote) {
	t.Helper()
	time.Sleep(announcementLife + time.Minute)
	mustCollect(t, c, remote)
	needed, present := named(t, c, remote)
	assert.ElementsMatch(t, needed, present)
	assert.LessOrEqual(t, len(remote.under(remoteContents)), len(present))
	assert.Empty(t, remote.under(remotePushes))
}

func TestACollectionFreesWhatNoSnapshotInABucketNeeds(t *testing.T) {
	remote, c, ctx := newRemote(), newCatalog(t), t.Context()
	assert.Zero(t, mustCollect(t, c, remote))
	first := save(t, c, Snapshot{}, "a")
	second, other := save(t, c, first, "b"), save(t, c, Snapshot{}, "c")
	for _, s := range []Snapshot{first, second, other} {
		mustPush(t, c, s, remote)
	}
	remote.calls = nil
	assert.Zero(t, mustCollect(t, c, remote).Deleted)
	assert.Zero(t, remote.count("put")+remote.count("delete"), "with nothing to free, it only reads")

	require.NoError(t, errors.Join(c.RemoveFromBucket(ctx, first.ID, remote), c.RemoveFromBucket(ctx, other.ID, remote)))
	assert.ErrorIs(t, c.RemoveFromBucket(ctx, other.ID, remote), ErrNotFound)
	assert.ErrorIs(t, c.RemoveFromBucket(ctx, "../format", remote), ErrNotFound)
	assert.Equal(t, 1, mustCollect(t, newCatalog(t), remote).Deleted, "the second draws on the first's bundle")
	assert.ErrorIs(t, pullFrom(t, newCatalog(t), other, remote), ErrNotFound)
	require.NoError(t, pullFrom(t, newCatalog(t), second, remote))

	require.NoError(t, c.RemoveFromBucket(ctx, second.ID, remote))
	remote.files[remote.under(remoteBundles)[0]+".1f.tmp"] = []byte("a driver's draft")
	mustCollect(t, c, remote)
	assert.Equal(t, []string{remoteFormat}, remote.under(""))
	assert.Equal(t, 3, mustPush(t, c, other, remote), "what was freed is sent again")
}

// A race has a bucket with garbage that the next push would like to draw on.
type race struct {
	remote *fakeRemote
	next   Snapshot
}

func newRace(t *testing.T, c *Catalog) func() race {
	start := newRemote()
	gone := save(t, c, Snapshot{}, "a")
	mustPush(t, c, gone, start)
	require.NoError(t, c.RemoveFromBucket(t.Context(), gone.ID, start))
	next := save(t, c, gone, "b")
	return func() race { return race{&fakeRemote{files: maps.Clone(start.files)}, next} }
}

// The collection stops before each of its calls in turn. The push then runs up to each of its own,
// where the collection goes on to its end.
func TestAPushAndACollectionMayOverlapAnywhere(t *testing.T) {
	c := newCatalog(t)
	fresh := newRace(t, c)
	for collectorAt, hasMore := 0, true; hasMore; collectorAt++ {
		for pusherAt, pushHasMore := 0, true; pushHasMore; pusherAt++ {
			r := fresh()
			stopped, resume, collected := make(chan struct{}), make(chan struct{}), make(chan struct{})
			collectorLine, collectorStopped := interrupted(r.remote, collectorAt, func() error {
				close(stopped)
				<-resume
				return nil
			})
			go func() {
				defer close(collected)
				_, err := c.CollectBucket(t.Context(), collectorLine)
				assert.NoError(t, err)
			}()
			select {
			case <-stopped:
			case <-collected:
			}
			finishCollection := sync.OnceValue(func() error {
				close(resume)
				<-collected
				return nil
			})
			pusherLine, pusherStopped := interrupted(r.remote, pusherAt, finishCollection)
			_, err := pushTo(t, c, r.next, pusherLine)
			require.NoError(t, errors.Join(err, finishCollection()))
			assertWhole(t, c, r.remote, "the collection stopped at %d, and the push at %d", collectorAt, pusherAt)
			hasMore, pushHasMore = *collectorStopped, *pusherStopped
		}
	}
}

func TestACollectionMayDieAnywhere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCatalog(t)
		fresh := newRace(t, c)
		for at, hasMore := 0, true; hasMore; at++ {
			r := fresh()
			line, died := interrupted(r.remote, at, func() error { return errDied })
			_, _ = c.CollectBucket(t.Context(), line)
			mustPush(t, c, r.next, r.remote)
			assertWhole(t, c, r.remote, "it died at %d", at)
			assertEndsClean(t, c, r.remote)
			assert.Empty(t, r.remote.under(remoteCondemned))
			hasMore = *died
		}
	})
}

func TestAPushMayDieOrSleepAnywhere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCatalog(t)
		fresh := newRace(t, c)
		for at, hasMore := 0, true; hasMore; at++ {
			r := fresh()
			line, died := interrupted(r.remote, at, func() error { return errDied })
			_, _ = pushTo(t, c, r.next, line)
			assertEndsClean(t, c, r.remote)

			r = fresh()
			line, _ = interrupted(r.remote, at, func() error {
				time.Sleep(2 * announcementLife)
				mustCollect(t, c, r.remote)
				return nil
			})
			_, err := pushTo(t, c, r.next, line)
			require.NoError(t, err)
			assertWhole(t, c, r.remote, "it slept at %d", at)
			hasMore = *died
		}
	})
}

func TestMachinesThatPushRemoveCollectAndDieBreakNoSnapshot(t *testing.T) {
	machines := []*Catalog{newCatalog(t), newCatalog(t), newCatalog(t)}
	var lineage []Snapshot
	var s Snapshot
	seedBucket := newRemote()
	for i := range 4 {
		s = save(t, machines[0], s, fmt.Sprint(i))
		lineage = append(lineage, s)
		mustPush(t, machines[0], s, seedBucket)
		for _, c := range machines[1:] {
			require.NoError(t, pullFrom(t, c, s, seedBucket))
		}
	}
	for seed := range uint64(8) {
		synctest.Test(t, func(t *testing.T) {
			remote := &fakeRemote{files: maps.Clone(seedBucket.files)}
			var running sync.WaitGroup
			for i, c := range machines {
				running.Go(func() { runMachine(t, c, remote, lineage, rand.New(rand.NewPCG(seed, uint64(i)))) })
			}
			running.Wait()
			assertEndsClean(t, machines[0], remote)
		})
	}
}

func runMachine(t *testing.T, c *Catalog, remote *fakeRemote, lineage []Snapshot, random *rand.Rand) {
	var mu sync.Mutex
	slow := hookedRemote{remote, func(string, string) error {
		mu.Lock()
		pause := time.Duration(random.ExpFloat64() * random.ExpFloat64() * float64(time.Second))
		mu.Unlock()
		time.Sleep(pause)
		return nil
	}}
	for range 25 {
		line, _ := interrupted(slow, random.IntN(100), func() error { return errDied })
		var err error
		switch s := lineage[random.IntN(len(lineage))]; random.IntN(4) {
		case 0:
			_, err = pushTo(t, c, s, line)
		case 1:
			_, err = c.CollectBucket(t.Context(), line)
		default:
			err = c.RemoveFromBucket(t.Context(), s.ID, line)
		}
		if !errors.Is(err, errDied) && !errors.Is(err, ErrNotFound) {
			assert.NoError(t, err)
		}
		assertWhole(t, c, remote)
	}
}

func TestAPullFollowsASnapshotToOtherBundles(t *testing.T) {
	remote, here, there := newRemote(), newCatalog(t), newCatalog(t)
	s := save(t, here, Snapshot{}, "a")
	mustPush(t, here, s, remote)
	const afterTheCover = 2
	line, _ := interrupted(remote, afterTheCover, func() error {
		require.NoError(t, here.RemoveFromBucket(t.Context(), s.ID, remote))
		assert.Equal(t, 1, mustCollect(t, here, remote).Deleted)
		mustPush(t, here, s, remote)
		return nil
	})
	require.NoError(t, there.Do(t.Context(), func(tx *Tx) error {
		_, err := tx.Pull(t.Context(), s.ID, line)
		return err
	}))
}

func TestWhatCannotBeReadStopsACollection(t *testing.T) {
	for name, text := range map[string]string{
		remoteCovers + strings.Repeat("0", 40):                    "of another key",
		remoteCovers + "of-a-later-naming":                        "?",
		fmt.Sprintf("pushes/aaaaaaaaaa-%012d", time.Now().Unix()): "damaged",
	} {
		c := newCatalog(t)
		r := newRace(t, c)()
		r.remote.files[name] = []byte(text)
		before := maps.Clone(r.remote.files)
		_, err := c.CollectBucket(t.Context(), r.remote)
		assert.ErrorContains(t, err, "nothing is collected")
		assert.Equal(t, before, r.remote.files)
	}
}

func TestAListingThatIsTooLongIsDivided(t *testing.T) {
	remote, c := newRemote(), newCatalog(t)
	for i := range 6 {
		s := save(t, c, Snapshot{}, fmt.Sprint(i))
		mustPush(t, c, s, remote)
		if i%2 == 0 {
			require.NoError(t, c.RemoveFromBucket(t.Context(), s.ID, remote))
		}
	}
	short := hookedRemote{remote, func(op, prefix string) error {
		if op == "list" && len(remote.under(prefix)) > 2 {
			return provider.ErrLimit
		}
		return nil
	}}
	assert.Equal(t, 3, mustCollect(t, c, short).Deleted)
	assertWhole(t, c, remote)
}

// The first release draws only on bundles whose lists it can read, in a bucket or in a store.
func TestTheFirstReleaseCannotLearnOfACollectableBundle(t *testing.T) {
	remote, c := newRemote(), newCatalog(t)
	mustPush(t, c, save(t, c, Snapshot{}, "a"), remote)
	assert.Empty(t, remote.under(remoteLists))
	assert.Equal(t, "sandbox bucket 1\n", string(remote.files[remoteFormat]))
	bundle := strings.TrimPrefix(remote.under(remoteBundles)[0], remoteBundles)
	assert.NotEqual(t, sharedKey.String()+bundle, c.known.checksumName(bundle))
}

// saveNoise records a snapshot that has a base's files, a new one of its own, and a large one that is rewritten.
func saveNoise(t *testing.T, tx *Tx, base Snapshot, number, size int) Snapshot {
	noise := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(number)}).Read(noise)
	b := tx.NewBuilder()
	require.NoError(t, errors.Join(
		b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}),
		b.Entry(provider.Entry{Path: "db"}), b.Data(noise),
		b.Entry(provider.Entry{Path: fmt.Sprint("log-", number)}), b.Data(fmt.Append(nil, "line ", number)),
	))
	root, err := tx.Finish(b, base.Root)
	require.NoError(t, err)
	s, err := tx.RecordLoose(Manifest{Kind: provider.Directory, Root: root}, nil)
	require.NoError(t, err)
	return s
}

func bytesUnder(remote *fakeRemote, prefix string) (size int) {
	for _, name := range remote.under(prefix) {
		size += len(remote.files[name])
	}
	return size
}

func TestSmallFilesKeepNoSupersededSaveInABucket(t *testing.T) {
	const size = 256 << 10
	remote, c, ctx := newRemote(), newCatalog(t), t.Context()
	claim, err := hold(t, c, remote, nil)
	require.NoError(t, err)
	defer claim.Release()
	var s Snapshot
	for i := range 30 {
		require.NoError(t, c.Do(ctx, func(tx *Tx) error {
			s = saveNoise(t, tx, s, i, size)
			return tx.Advance(ctx, claim, s, nil)
		}))
		require.NoError(t, c.AutoCollectBucket(ctx, remote))
		assert.Less(t, bytesUnder(remote, remoteBundles), (minNewBundles+1)*size)
	}
	assert.LessOrEqual(t, remote.count("put "+remoteCondemned), 8, "not every save collects")
	require.NoError(t, pullFrom(t, newCatalog(t), s, remote))

	remote.calls = nil
	require.NoError(t, reopen(t, c).AutoCollectBucket(ctx, remote))
	assert.Empty(t, remote.calls, "a process that has not written leaves the bucket alone")
}

func TestTheCoverOfASaveThatWasCutShortGoesWithTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		here, there, ctx := newCatalog(t), newCatalog(t), t.Context()
		saveOn := func(c *Catalog, claim *NameLock, file string) (s Snapshot, _ error) {
			err := c.Do(ctx, func(tx *Tx) error {
				s = recordLoose(t, tx, file)
				return tx.Advance(ctx, claim, s, nil)
			})
			return s, err
		}
		for at, hasMore := 0, true; hasMore; at++ {
			remote := newRemote()
			dying, err := hold(t, here, remote, func(*NameLock, error) {})
			require.NoError(t, err)
			_, err = saveOn(here, dying, fmt.Sprint("first-", at))
			require.NoError(t, err)
			dying.stopRenewing()
			line, died := interrupted(remote, at, func() error { return errDied })
			dying.lease.Remote, dying.lease.bucket.remote = line, line
			_, _ = saveOn(here, dying, fmt.Sprint("second-", at))
			dying.lease = nil
			dying.Release()

			time.Sleep(time.Hour)
			heir, err := hold(t, there, remote, nil)
			require.NoError(t, err)
			assert.True(t, heir.TookOver)
			last, err := saveOn(there, heir, fmt.Sprint("third-", at))
			require.NoError(t, err)
			heir.Release()
			assert.Equal(t, []string{remoteCovers + last.ID}, remote.under(remoteCovers), "it died at %d", at)
			assert.ErrorIs(t, there.RemoveFromBucket(ctx, last.ID, remote), ErrInUse)

			next, err := hold(t, here, remote, nil)
			require.NoError(t, err)
			assert.False(t, next.TookOver)
			require.NoError(t, here.Do(ctx, func(tx *Tx) error { return tx.Forget(ctx, next) }))
			next.Release()
			assertEndsClean(t, here, remote)
			assert.Empty(t, remote.under(remoteBundles), "a machine whose own head was old has removed the name")
			hasMore = *died
		}
	})
}
