package cloud_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gocloud.dev/blob"
	"gocloud.dev/blob/memblob"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/snapshot/cloud"
	"github.com/sandbox/sandbox/wasm"
)

// A fleet is machines that have nothing in common but a bucket and a key.
type fleet struct {
	t          *testing.T
	bucket     *blob.Bucket
	key, image string
	leaseTime  time.Duration
	isAlone    bool
}

func newFleet(t *testing.T, bucket *blob.Bucket) *fleet {
	key, err := snapshot.NewKey()
	require.NoError(t, err)
	// A module whose _start does nothing.
	const idle = "\x00asm\x01\x00\x00\x00\x01\x04\x01\x60\x00\x00\x03\x02\x01\x00" +
		"\x07\x0a\x01\x06_start\x00\x00\x0a\x04\x01\x02\x00\x0b"
	image := filepath.Join(t.TempDir(), "idle.wasm")
	require.NoError(t, os.WriteFile(image, []byte(idle), 0o644))
	return &fleet{t: t, bucket: bucket, key: key, image: image}
}

type machine struct {
	*sandbox.Manager
	t        *testing.T
	stateDir string
	remote   *faultyRemote
}

// A faultyRemote is a machine's connection to the bucket, which a test can cut or delay.
type faultyRemote struct {
	snapshot.Remote
	isCut atomic.Bool
	// delay, if set, gets the next head, which then fails, to deliver later.
	delay atomic.Pointer[func(deliver func())]
}

func (l *faultyRemote) Put(ctx context.Context, name string, data []byte) error {
	if l.isCut.Load() {
		return errCut
	}
	delay := l.delay.Load()
	if delay != nil && strings.Contains(name, "sandbox-project/head-") && l.delay.CompareAndSwap(delay, nil) {
		(*delay)(func() { _ = l.Remote.Put(context.Background(), name, data) })
		return errCut
	}
	return l.Remote.Put(ctx, name, data)
}

func (f *fleet) start() *machine { return f.startIn(testenv.TempDir(f.t)) }

func (f *fleet) startIn(stateDir string) (m *machine) {
	m = &machine{remote: &faultyRemote{Remote: cloud.Remote(f.bucket)}, t: f.t, stateDir: stateDir}
	var err error
	m.Manager, err = sandbox.Open(f.t.Context(), sandbox.Config{
		Providers: []provider.Provider{wasm.New(wasm.Options{})}, StateDir: stateDir, DefaultImage: f.image,
		ShareNames: !f.isAlone, LeaseTime: f.leaseTime, RemoteStore: func(string) snapshot.Remote { return m.remote },
		Snapshots: snapshot.Options{Key: f.key},
	})
	require.NoError(f.t, err)
	f.t.Cleanup(func() { m.Close() })
	return m
}

var project = sandbox.Spec{
	Name: "project", Persistence: sandbox.Filesystem, Mounts: []sandbox.Mount{{Path: "/v", Volume: "data"}},
}

func (m *machine) create() sandbox.Sandbox {
	sb, err := m.Create(m.t.Context(), project)
	require.NoError(m.t, err)
	return sb
}

func (m *machine) resume() sandbox.Sandbox {
	m.t.Helper()
	sb, err := m.Resume(m.t.Context(), "project", sandbox.Spec{})
	require.NoError(m.t, err)
	return sb
}

// note adds a word to a file of the sandbox's and to one of its volume's, and returns what they then hold.
func note(t *testing.T, sb sandbox.Sandbox, word string) (both string) {
	for _, path := range []string{"/log", "/v/log"} {
		text, _ := sb.Files().ReadFile(t.Context(), path)
		assert.NoError(t, sb.Files().WriteFile(t.Context(), path, append(text, word...), 0))
		both += string(text) + word + " "
	}
	return both
}

func TestANameMovesBetweenMachinesOverS3(t *testing.T) {
	bucket, _ := startS3(t)
	f, ctx := newFleet(t, bucket), t.Context()
	a, b := f.start(), f.start()
	sb := a.create()
	note(t, sb, "a")
	taken, err := sb.Snapshot(ctx, sandbox.SnapshotOptions{})
	require.NoError(t, err)
	_, resumeErr := b.Resume(ctx, "project", sandbox.Spec{})
	_, mountErr := b.Create(ctx, sandbox.Spec{Mounts: project.Mounts})
	for _, err := range []error{resumeErr, mountErr, b.Remove(ctx, "project"), b.RemoveVolume(ctx, "data")} {
		assert.ErrorIs(t, err, sandbox.ErrInUse)
		assert.ErrorContains(t, err, "on another machine")
	}
	require.NoError(t, sb.Pause(ctx))

	_, err = b.Create(ctx, project)
	assert.ErrorIs(t, err, sandbox.ErrExists)
	tenant, err := b.In("tenant")
	require.NoError(t, err)
	_, err = tenant.Resume(ctx, "project", sandbox.Spec{})
	assert.ErrorIs(t, err, sandbox.ErrNotFound)
	_, err = b.Create(ctx, sandbox.Spec{From: taken, Image: f.image})
	assert.NoError(t, err)

	sb = b.resume()
	assert.Equal(t, "ab ab ", note(t, sb, "b"))
	require.NoError(t, sb.Pause(ctx))
	sb = a.resume()
	assert.Equal(t, "aba aba ", note(t, sb, "a"), "its own copy was out of date")
	require.NoError(t, sb.Close())

	require.NoError(t, b.Remove(ctx, "project"))
	_, err = a.Resume(ctx, "project", sandbox.Spec{})
	assert.ErrorIs(t, err, sandbox.ErrNotFound)
	assert.Equal(t, "! aba! ", note(t, a.create(), "!"))
}

func TestMachinesThatRaceLoseNoSave(t *testing.T) {
	f := newFleet(t, memblob.OpenBucket(nil))
	require.NoError(t, f.start().create().Close())
	var holders, saves atomic.Int32
	var racers sync.WaitGroup
	for range 4 {
		m := f.start()
		racers.Go(func() {
			for saves.Load() < 20 {
				sb, err := m.Resume(t.Context(), "project", sandbox.Spec{})
				if errors.Is(err, sandbox.ErrInUse) {
					continue
				}
				if !assert.NoError(t, err) {
					return
				}
				assert.EqualValues(t, 1, holders.Add(1))
				note(t, sb, "x")
				holders.Add(-1)
				assert.NoError(t, sb.Close())
				saves.Add(1)
			}
		})
	}
	racers.Wait()
	assert.Len(t, note(t, f.start().resume(), ""), 2*int(saves.Load()+1))
}

func TestAMachineThatIsCutOffGivesWay(t *testing.T) {
	f := newFleet(t, memblob.OpenBucket(nil))
	patient := f.start()
	f.leaseTime = 3 * time.Second
	hasty := f.start()
	sb := hasty.create()
	note(t, sb, "unsaved")
	time.Sleep(f.leaseTime)
	_, err := patient.Resume(t.Context(), "project", sandbox.Spec{})
	require.ErrorIs(t, err, sandbox.ErrInUse, "the lease was renewed")

	hasty.remote.isCut.Store(true)
	var twin sandbox.Sandbox
	require.Eventually(t, func() bool {
		twin, err = patient.Resume(t.Context(), "project", sandbox.Spec{})
		return err == nil
	}, time.Minute, 50*time.Millisecond)
	<-sb.Done()
	assert.ErrorContains(t, sb.Err(), "lease could not be renewed")
	assert.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)
	assert.Equal(t, "new new ", note(t, twin, "new"))
}

func TestWhatADeadOwnerLeftIsSavedUnlessAnotherHasTakenOver(t *testing.T) {
	for _, isTakenOver := range []bool{false, true} {
		t.Run(fmt.Sprint(isTakenOver), func(t *testing.T) {
			f := newFleet(t, memblob.OpenBucket(nil))
			other := f.start()
			if isTakenOver {
				f.leaseTime = 3 * time.Second
			}
			dying := f.start()
			note(t, dying.create(), "old")
			ended, cancel := context.WithCancel(t.Context())
			cancel()
			require.ErrorIs(t, dying.Shutdown(ended), sandbox.ErrNotSaved)
			f.leaseTime = 0

			want := "old old "
			if isTakenOver {
				require.Eventually(t, func() bool {
					sb, err := other.Resume(t.Context(), "project", sandbox.Spec{})
					return err == nil && note(t, sb, "new") != "" && assert.NoError(t, sb.Close())
				}, time.Minute, 50*time.Millisecond)
				want = "new new "
			} else {
				_, err := other.Resume(t.Context(), "project", sandbox.Spec{})
				require.ErrorIs(t, err, sandbox.ErrInUse, "a save is still owed")
			}
			recovered := f.startIn(dying.stateDir).Recovered()
			require.Len(t, recovered, 1)
			assert.Equal(t, !isTakenOver, recovered[0].Latest)
			if isTakenOver {
				assert.ErrorContains(t, recovered[0].Err, "another machine has taken over the name")
				assert.ErrorContains(t, recovered[0].Err, "what the engine had written is kept in")
			}
			assert.Equal(t, want, note(t, other.resume(), ""))
		})
	}
}

func TestAnotherKeyTakesNothing(t *testing.T) {
	f := newFleet(t, memblob.OpenBucket(nil))
	require.NoError(t, f.start().create().Close())
	_, err := newFleet(t, f.bucket).start().Resume(t.Context(), "project", sandbox.Spec{})
	assert.ErrorIs(t, err, snapshot.ErrWrongKey)
	f.start().resume()
}

func TestAnOutageLosesNothing(t *testing.T) {
	f := newFleet(t, memblob.OpenBucket(nil))
	m := f.start()
	sb := m.create()
	note(t, sb, "kept")
	m.remote.isCut.Store(true)
	require.ErrorIs(t, sb.Close(), sandbox.ErrNotSaved)
	_, err := m.Resume(t.Context(), "project", sandbox.Spec{})
	require.ErrorIs(t, err, errCut)
	m.remote.isCut.Store(false)
	assert.Equal(t, "kept kept ", note(t, m.resume(), ""))
}

func TestAWriteThatComesLateUndoesNoSave(t *testing.T) {
	f := newFleet(t, memblob.OpenBucket(nil))
	m := f.start()
	sb := m.create()
	var deliver func()
	m.remote.delay.Store(new(func(late func()) { deliver = late }))
	note(t, sb, "1")
	require.Error(t, sb.Pause(t.Context()))
	note(t, sb, "2")
	require.NoError(t, sb.Pause(t.Context()))
	deliver()
	assert.Equal(t, "12 12 ", note(t, f.start().resume(), ""))
}

func TestASaveMadeWithoutSharingIsNotOverwritten(t *testing.T) {
	f := newFleet(t, memblob.OpenBucket(nil))
	shared, other := f.start(), f.start()
	f.isAlone = true
	alone := f.startIn(shared.stateDir)
	visit := func(m *machine, word string) string {
		sb := m.resume()
		defer sb.Close()
		return note(t, sb, word)
	}
	require.NoError(t, shared.create().Close())
	visit(alone, "1")
	assert.Equal(t, "12 12 ", visit(shared, "2"))

	visit(alone, "3")
	assert.Equal(t, "124 124 ", visit(other, "4"))
	_, err := shared.Resume(t.Context(), "project", sandbox.Spec{})
	assert.ErrorContains(t, err, "each have a save that the other lacks")
	require.NoError(t, errors.Join(alone.Remove(t.Context(), "project"), alone.RemoveVolume(t.Context(), "data")))
	assert.Equal(t, "124 124 ", visit(shared, ""))
}

func TestADamagedStoreIsNoticed(t *testing.T) {
	f, ctx := newFleet(t, memblob.OpenBucket(nil)), t.Context()
	m := f.start()
	only := func(prefix string) string {
		names, err := m.remote.List(ctx, prefix)
		require.NoError(t, err)
		require.Len(t, names, 1)
		return names[0]
	}
	const heads = "names/in-default/sandbox-project/head-"
	require.NoError(t, m.create().Close())
	old := only(heads)
	text, err := f.bucket.ReadAll(ctx, old)
	require.NoError(t, err)
	require.NoError(t, m.resume().Close())
	require.NoError(t, errors.Join(m.remote.Delete(ctx, only(heads)), m.remote.Put(ctx, old, text)))

	_, err = m.Resume(ctx, "project", sandbox.Spec{})
	assert.ErrorContains(t, err, "has gone back")
	other := f.start()
	_, err = other.Resume(ctx, "project", sandbox.Spec{})
	assert.ErrorContains(t, err, "last save is missing")
	require.NoError(t, other.Remove(ctx, "project"))
	assert.ErrorIs(t, other.Remove(ctx, "project"), sandbox.ErrNotFound)
	m.create()
}

func TestASharedNameLeavesNoOldSavesInItsBucket(t *testing.T) {
	bucket, _ := startS3(t)
	f, ctx := newFleet(t, bucket), t.Context()
	bundles := func() int {
		names, err := cloud.Remote(bucket).List(ctx, "bundles/")
		require.NoError(t, err)
		return len(names)
	}
	m := f.start()
	require.NoError(t, m.create().Close())
	for range 12 {
		m = f.startIn(m.stateDir)
		sb := m.resume()
		note(t, sb, "x")
		require.NoError(t, m.Close())
		assert.LessOrEqual(t, bundles(), 12, "each run sends two")
	}

	other := f.start()
	sb := other.resume()
	assert.Len(t, note(t, sb, ""), 2*13)
	taken, err := sb.Snapshot(ctx, sandbox.SnapshotOptions{})
	require.NoError(t, errors.Join(err, sb.Close(), other.Remove(ctx, "project"), other.RemoveVolume(ctx, "data")))
	_, err = other.Collect(ctx)
	require.NoError(t, err)
	third := f.start()
	_, err = third.Create(ctx, sandbox.Spec{From: taken})
	require.NoError(t, err, "a snapshot outlasts its name")

	require.NoError(t, third.RemoveSnapshot(ctx, taken))
	assert.ErrorIs(t, third.RemoveSnapshot(ctx, taken), sandbox.ErrNotFound)
	collected, err := third.Collect(ctx)
	require.NoError(t, err)
	assert.Positive(t, collected.Remote.Bundles)
	assert.Zero(t, bundles())
}
