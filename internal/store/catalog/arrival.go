package catalog

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/sealed"
)

// A shared name's save is pulled without the segments of its memory, so that the name can resume at once. They stay in
// the bucket until something opens that memory.

// An arrival is the [sealed.Source] of such memory. It fetches all the missing segments in the background, and each one
// that a reader waits for at once.
type arrival struct {
	from bucket
	id   string
	// lifetime ends with Close, which waits for prefetching.
	lifetime    context.Context
	stop        context.CancelFunc
	prefetching sync.WaitGroup

	// plan returns, for each object of the snapshot, a function that fetches its bundle once.
	plan func() (map[objects.Ref]func() error, error)
	// pullAll is for when a bundle has gone, as it may if the snapshot has been pushed again.
	pullAll func() error
}

func (c *Catalog) newArrival(ctx context.Context, id string, remote Remote, missing []objects.Ref) *arrival {
	a := &arrival{from: bucket{remote, c}, id: id}
	a.lifetime, a.stop = context.WithCancel(context.WithoutCancel(ctx)) // an image outlasts the call that opens it
	a.plan = sync.OnceValues(a.makePlan)
	a.pullAll = sync.OnceValue(func() error {
		return c.Do(a.lifetime, func(t *Tx) error { return t.pullObjects(a.lifetime, id, remote) })
	})
	a.prefetching.Go(func() {
		_ = inParallel(missing, a.fetchBundleOf) // a reader that needs the segment gets the error
	})
	return a
}

func (a *arrival) makePlan() (map[objects.Ref]func() error, error) {
	plan := map[objects.Ref]func() error{}
	err := a.from.catalog.Do(a.lifetime, func(t *Tx) error {
		p := t.newPull(a.id, a.from.remote)
		_, _, bundles, err := p.fetchCover(a.lifetime)
		if err != nil {
			return err
		}
		err = inParallel(bundles, func(bundle string) error { return p.fetchList(a.lifetime, bundle) })
		for bundle, held := range p.lists {
			fetch := sync.OnceValue(func() error { return a.fetchBundle(bundle) })
			for _, ref := range held {
				plan[ref] = fetch
			}
		}
		return err
	})
	return plan, err
}

func (a *arrival) fetchBundleOf(ref objects.Ref) error {
	plan, err := a.plan()
	if err != nil {
		return err
	}
	if fetch := plan[ref]; fetch != nil {
		return fetch()
	}
	return errBundleLost
}

// fetchBundle has no session open while it downloads, so a slow bucket holds up no collection.
func (a *arrival) fetchBundle(bundle string) error {
	data, err := a.from.downloadBundle(a.lifetime, bundle)
	if err != nil {
		return err
	}
	return a.from.catalog.Do(a.lifetime, func(t *Tx) error {
		if err := objects.ReadBlobs(bufio.NewReader(bytes.NewReader(data)), t.PutBlob); err != nil {
			return err
		}
		return t.Commit()
	})
}

// Fetch implements [sealed.Source].
func (a *arrival) Fetch(ref objects.Ref, into *objects.Set) error {
	err := a.fetchBundleOf(ref)
	if errors.Is(err, errBundleLost) {
		err = a.pullAll()
	}
	if err != nil {
		return fmt.Errorf("fetch the memory from the remote store: %w", err)
	}
	return a.from.catalog.Do(a.lifetime, func(t *Tx) error { return into.Add(t.Session, ref) })
}

// Close implements [sealed.Source].
func (a *arrival) Close() {
	a.stop()
	a.prefetching.Wait()
}

// missingSegments returns the segments of a snapshot's memory that the store's index lacks.
func (t *Tx) missingSegments(s Snapshot) ([]objects.Ref, error) {
	if !s.HasChunkedMemory() {
		return nil, nil
	}
	segments, err := sealed.Segments(t.Forest, s.Memory.Sealed)
	return slices.DeleteFunc(segments, func(ref objects.Ref) bool {
		size, _ := t.StoredSize(ref) // Segments has read the index
		return size > 0
	}), err
}

// bucketFor returns the bucket that has the missing segments of s.
func (c *Catalog) bucketFor(s Snapshot) (Remote, error) {
	if c.Bucket != nil {
		if remote := c.Bucket(); remote != nil {
			return remote, nil
		}
	}
	return nil, objects.Corrupt("a part of the memory of snapshot %.12s is missing; if it came from a remote store, "+
		"pull it again", s.ID)
}

// completeMemory fetches what has not arrived of a snapshot's memory.
func (t *Tx) completeMemory(ctx context.Context, s Snapshot) error {
	if missing, err := t.missingSegments(s); len(missing) == 0 || err != nil {
		return err
	}
	remote, err := t.bucketFor(s)
	if err != nil {
		return err
	}
	return t.pullObjects(ctx, s.ID, remote)
}

// pullObjects pulls the objects of a snapshot that the store has already.
func (t *Tx) pullObjects(ctx context.Context, id string, remote Remote) error {
	_, err := t.newPull(id, remote).run(ctx, func(Snapshot, []byte) error { return t.Commit() })
	return err
}
