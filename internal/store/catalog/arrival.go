package catalog

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/sealed"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

// A shared name's save is pulled without the segments of its memory, so that the name can resume at once. They stay in
// the bucket until something opens that memory.

// arrivalTimeout is how long a reader keeps asking a bucket that fails. To give up ends a guest that is running.
const arrivalTimeout = time.Minute

// An arrival is the [sealed.Source] of such memory. It fetches all the missing segments in the background, and each one
// that a reader waits for at once.
type arrival struct {
	from  bucket
	id    string
	image *sealed.Image
	// lifetime ends with Close, which waits for prefetching.
	lifetime    context.Context
	stop        context.CancelFunc
	prefetching sync.WaitGroup

	// plan has, for each object of the snapshot, a function that fetches its bundle once. makePlan sets it.
	plan     map[objects.Ref]func() error
	makePlan func() error
	// pullAll is for when a bundle has gone, as it may if the snapshot has been pushed again.
	pullAll func() error
}

// newArrival starts to fetch what image, which is the memory of the snapshot id, lacks.
func (c *Catalog) newArrival(ctx context.Context, id string, remote Remote, image *sealed.Image) *arrival {
	a := &arrival{from: bucket{remote, c}, id: id, image: image}
	a.lifetime, a.stop = context.WithCancel(context.WithoutCancel(ctx)) // an image outlasts the call that opens it
	a.makePlan = untilSuccess(func() error { return c.Do(a.lifetime, a.readPlan) })
	a.pullAll = untilSuccess(func() error {
		return a.store(func(t *Tx) error { return t.pullObjects(a.lifetime, id, remote) })
	})
	a.prefetching.Go(func() {
		_ = inParallel(image.Missing(), a.fetchBundleOf) // a reader that needs the segment tries again
	})
	return a
}

// untilSuccess is like [sync.OnceValue], but a call that follows a failure tries work again.
func untilSuccess(work func() error) func() error {
	var attempts singleflight.Group
	isDone := false
	return func() error {
		_, err, _ := attempts.Do("", func() (_ any, err error) {
			if !isDone {
				err = work()
				isDone = err == nil
			}
			return nil, err
		})
		return err
	}
}

// readPlan sets a.plan from the snapshot's cover.
func (a *arrival) readPlan(t *Tx) error {
	p := t.newPull(a.id, a.from.remote)
	_, _, bundles, err := p.fetchCover(a.lifetime)
	if err != nil {
		return err
	}
	err = inParallel(bundles, func(bundle string) error { return p.fetchList(a.lifetime, bundle) })
	a.plan = map[objects.Ref]func() error{}
	for bundle, held := range p.lists {
		fetch := untilSuccess(func() error { return a.fetchBundle(bundle) })
		for _, ref := range held {
			a.plan[ref] = fetch
		}
	}
	return err
}

func (a *arrival) fetchBundleOf(ref objects.Ref) error {
	if err := a.makePlan(); err != nil {
		return err
	}
	if fetch := a.plan[ref]; fetch != nil {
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
	return a.store(func(t *Tx) error {
		if err := objects.ReadBlobs(bufio.NewReader(bytes.NewReader(data)), t.PutBlob); err != nil {
			return err
		}
		return t.Commit()
	})
}

// store gives the image the segments that add commits. It does so in the same Tx, since the snapshot may have been
// removed, and then the next collection deletes them.
func (a *arrival) store(add func(*Tx) error) error {
	return a.from.catalog.Do(a.lifetime, func(t *Tx) error {
		if err := add(t); err != nil {
			return err
		}
		return a.image.FindSegments(t.Session)
	})
}

// Fetch implements [sealed.Source].
func (a *arrival) Fetch(ref objects.Ref) error {
	for deadline := time.Now().Add(arrivalTimeout); ; {
		err := a.fetchBundleOf(ref)
		if errors.Is(err, errBundleLost) {
			err = a.pullAll()
		}
		if err == nil {
			return nil
		}
		isHopeless := isFinal(err) || errors.Is(err, ErrNotFound) || time.Now().After(deadline)
		if isHopeless || !wake.Sleep(a.lifetime, time.Second) {
			return fmt.Errorf("fetch the memory from the remote store: %w", err)
		}
	}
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
