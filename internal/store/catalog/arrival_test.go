package catalog

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/sealed"
	"github.com/sandbox/sandbox/provider"
)

// An arrivalFixture is a store that has taken over a shared name whose save has 48 MiB of memory.
type arrivalFixture struct {
	*testing.T
	*Catalog
	remote *fakeRemote
	save   Snapshot
	memory []byte
}

func newArrivalFixture(t *testing.T) arrivalFixture {
	f := arrivalFixture{T: t, Catalog: newCatalog(t), remote: newRemote(), memory: make([]byte, 48<<20)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(f.memory)
	first := newCatalog(t)
	take := func(c *Catalog) *NameLock {
		claim, err := c.Take(Sandbox, "paused")
		require.NoError(t, err)
		sharing := Sharing{Remote: f.remote, Namespace: "default", LeaseTime: 3 * time.Minute}
		require.NoError(t, c.Share(t.Context(), claim, sharing, false))
		return claim
	}
	claim := take(first)
	require.NoError(t, first.Do(t.Context(), func(tx *Tx) error {
		w := sealed.NewWriter(t.Context(), tx.Forest, nil)
		part := w.Part(MemoryPart)
		require.NoError(t, errors.Join(part.Entry(provider.Entry{Path: "pages"}), part.Data(f.memory), part.Close()))
		ref, key, err := w.Finish()
		require.NoError(t, err)
		f.save, err = tx.RecordLoose(Manifest{Kind: provider.Memory, Memory: &Memory{Sealed: ref}}, &Secrets{Key: key.String()})
		require.NoError(t, err)
		return tx.Advance(t.Context(), claim, f.save, nil)
	}))
	claim.Release()

	f.Bucket = func() Remote { return f.remote }
	t.Cleanup(take(f.Catalog).Release)
	return f
}

func (f arrivalFixture) open() (image *sealed.Image, _ error) {
	err := f.Do(f.Context(), func(tx *Tx) error {
		secrets, err := tx.SecretsOf(f.save)
		require.NoError(f, err)
		image, err = tx.OpenMemory(f.Context(), f.save, secrets)
		return err
	})
	if err == nil {
		f.Cleanup(image.Close)
	}
	return image, err
}

func (f arrivalFixture) read(image *sealed.Image, start, end int) error {
	file, err := image.File(MemoryPart, "pages")
	require.NoError(f, err)
	got := make([]byte, end-start)
	if _, err := file.ReadAt(got, int64(start)); err != nil {
		return err
	}
	assert.True(f, bytes.Equal(f.memory[start:end], got))
	return nil
}

func TestANamesMemoryIsReadBeforeAllOfItHasArrived(t *testing.T) {
	f := newArrivalFixture(t)
	_, arrived := f.objects.Size()
	assert.Less(t, arrived, int64(len(f.memory)/2))

	var stalled atomic.Bool
	goOn := make(chan struct{})
	f.remote.before = func(_ context.Context, _, name string) error {
		if strings.HasPrefix(name, remoteBundles) && stalled.CompareAndSwap(false, true) {
			<-goOn
		}
		return nil
	}
	image, err := f.open()
	require.NoError(t, err)
	const parts = 12
	done := make(chan error, parts)
	for i := range parts {
		go func() { done <- f.read(image, i*len(f.memory)/parts, (i+1)*len(f.memory)/parts) }()
	}
	for range parts / 2 { // while one bundle has not come
		require.NoError(t, <-done)
	}
	close(goOn)
	for range parts / 2 {
		require.NoError(t, <-done)
	}
}

func TestMemoryThatHasNotArrivedIsFetchedForAnExport(t *testing.T) {
	f := newArrivalFixture(t)
	var archive bytes.Buffer
	require.NoError(t, f.Do(t.Context(), func(tx *Tx) error { return tx.Export(t.Context(), f.save, &archive) }))
	assert.Greater(t, archive.Len(), len(f.memory))
}

func TestMemoryThatCannotArriveSaysWhy(t *testing.T) {
	f := newArrivalFixture(t)
	for _, name := range f.remote.under(remoteBundles) {
		require.NoError(t, f.remote.Delete(t.Context(), name))
	}
	image, err := f.open()
	require.NoError(t, err)
	assert.ErrorIs(t, f.read(image, 0, len(f.memory)), errBundleLost)

	f.Bucket = nil
	_, err = f.open()
	assert.ErrorContains(t, err, "pull it again")
}
