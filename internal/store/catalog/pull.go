package catalog

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/sealed"
)

const (
	maxParallelRequests = 8
	// pullAttempts bounds how often a pull starts again because the snapshot has moved to other bundles.
	pullAttempts = 5
)

var errBundleLost = errors.New("the remote store has lost a bundle")

// A pull is the state of fetching one snapshot.
type pull struct {
	*Tx
	id    string
	from  bucket
	meter *Meter
	// leavesMemory leaves the segments of the memory for an arrival.
	leavesMemory bool

	// mu guards lists, uncommitted, the Tx's session and the meter, while downloads run in parallel.
	mu sync.Mutex
	// lists has the list of each bundle in the cover, or nil if the bucket has lost that list.
	lists map[string]list
	// uncommitted counts the bytes fetched since the last commit.
	uncommitted int
}

// Pull fetches the parts of a snapshot that this store lacks, and adds the snapshot. After a failure the fetched
// objects are kept, so that a second attempt goes on from there.
func (t *Tx) Pull(ctx context.Context, id string, remote Remote) (Snapshot, error) {
	return t.newPull(id, remote).run(ctx, t.addKept)
}

func (t *Tx) newPull(id string, remote Remote) *pull {
	meter := t.Meter("pull", fmt.Sprintf("%.12s", id), Unknown)
	return &pull{Tx: t, id: id, from: bucket{remote, t.Catalog}, meter: meter, lists: map[string]list{}}
}

// run fetches the snapshot, and stores it with add.
func (p *pull) run(ctx context.Context, add func(s Snapshot, key []byte) error) (Snapshot, error) {
	if !IsID(p.id) {
		return Snapshot{}, fmt.Errorf("%w; a remote store needs the whole id", NotFound(p.id))
	}
	defer p.meter.End()
	var tried []string
	var failure error
	for range pullAttempts {
		s, key, bundles, err := p.fetchCover(ctx)
		if err != nil {
			return s, err
		}
		if failure != nil && slices.Equal(bundles, tried) {
			return s, failure
		}
		err = p.fetchObjects(ctx, s, bundles)
		if err == nil {
			return s, add(s, key)
		}
		_ = p.Commit() // after a failure, the objects are only fetched again
		if !errors.Is(err, errBundleLost) {
			return s, err
		}
		// A collection deletes a bundle only once the snapshot has been removed, or pushed again with other bundles.
		// So read the cover again.
		tried = bundles
		failure = err
		clear(p.lists)
	}
	return Snapshot{}, failure
}

// fetchCover reads the cover of the snapshot. It refuses a memory snapshot that this store's key does not open.
func (p *pull) fetchCover(ctx context.Context) (s Snapshot, key []byte, bundles []string, err error) {
	if _, err := p.from.checkFormat(ctx); err != nil {
		return s, nil, nil, err
	}
	cover, err := p.from.download(ctx, remoteCovers+p.id)
	if errors.Is(err, fs.ErrNotExist) { // only the cause tells whether the bucket itself is missing
		err = fmt.Errorf("%w (%s)", notFoundInBucket(p.id), err.Error())
	}
	if err != nil {
		return s, nil, nil, err
	}
	r := bufio.NewReader(bytes.NewReader(cover))
	if s, key, bundles, err = parseRemoteCover(p.id, r); err != nil {
		return s, nil, nil, err
	}
	return s, key, bundles, p.checkKey(s, key)
}

// parseRemoteCover parses the cover that a bucket has under id, with the names of its bundles.
func parseRemoteCover(id string, r *bufio.Reader) (s Snapshot, key []byte, bundles []string, err error) {
	if s, key, err = parseCover(r); err != nil {
		return s, nil, nil, err
	}
	lines := bufio.NewScanner(r)
	for lines.Scan() {
		bundles = append(bundles, lines.Text())
	}
	switch {
	case s.ID != id:
		err = objects.Corrupt("the remote store has another snapshot in place of %.12s", id)
	case lines.Err() != nil, slices.ContainsFunc(bundles, isNotBundleName):
		err = objects.Corrupt("snapshot %.12s in the remote store names its bundles wrongly", id)
	}
	return s, key, bundles, err
}

// fetchObjects fetches every object of s that this store lacks. It first fetches, in parallel, the bundles of which the
// store has no object, since each holds something that is needed. Only a walk of the trees can tell which of the other
// bundles are needed.
func (p *pull) fetchObjects(ctx context.Context, s Snapshot, bundles []string) error {
	if err := inParallel(bundles, func(bundle string) error { return p.fetchList(ctx, bundle) }); err != nil {
		return err
	}
	where := map[objects.Ref]string{}
	for bundle, held := range p.lists {
		for _, ref := range held {
			where[ref] = bundle
		}
	}
	fetch := func(ref objects.Ref) error { return p.fetchObject(ctx, ref, where[ref]) }
	left, err := p.segmentsToLeave(s, where, fetch)
	if err != nil {
		return err
	}
	err = inParallel(bundles, func(bundle string) error {
		if isNew, err := p.isAllWanted(bundle, left); !isNew || err != nil {
			return err
		}
		return p.fetchBundle(ctx, bundle)
	})
	if err != nil {
		return err
	}
	return p.eachObject(ctx, s, func(ref objects.Ref) error {
		if left[ref] {
			return nil
		}
		return fetch(ref)
	})
}

// segmentsToLeave returns the objects that the pull is not to fetch. It fetches the two that list them.
func (p *pull) segmentsToLeave(
	s Snapshot, where map[objects.Ref]string, fetch func(objects.Ref) error,
) (map[objects.Ref]bool, error) {
	left := map[objects.Ref]bool{}
	if !p.leavesMemory || !s.HasChunkedMemory() || where[s.Memory.Sealed] == "" { // a list may have been lost
		return left, nil
	}
	if err := fetch(s.Memory.Sealed); err != nil {
		return nil, err
	}
	top, err := p.Top(s.Memory.Sealed)
	if err != nil || where[top.List] == "" {
		return left, err
	}
	if err := fetch(top.List); err != nil {
		return nil, err
	}
	segments, err := sealed.Segments(p.Forest, s.Memory.Sealed)
	for _, ref := range segments {
		left[ref] = where[ref] != ""
	}
	return left, err
}

// isAllWanted reports whether the list of bundle has no object that is in left, or that this store has.
func (p *pull) isAllWanted(bundle string, left map[objects.Ref]bool) (bool, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, ref := range p.lists[bundle] {
		if left[ref] {
			return false, nil
		}
		if has, err := p.Has(ref); has || err != nil {
			return false, err
		}
	}
	return true, nil
}

// fetchObject makes sure that this store has the object ref, by fetching bundle if need be. The name bundle is empty
// if no list has the object.
func (p *pull) fetchObject(ctx context.Context, ref objects.Ref, bundle string) error {
	if has, err := p.Has(ref); has || err != nil {
		return err
	}
	if bundle != "" {
		if err := p.fetchBundle(ctx, bundle); err != nil {
			return err
		}
		if has, err := p.Has(ref); has || err != nil {
			return err
		}
	}
	return objects.Corrupt("the remote store lacks object %.12s", ref)
}

// inParallel calls work for each of names, maxParallelRequests at a time, and returns the first failure. After
// a failure it starts no more calls, but lets those finish that have started.
func inParallel[T any](names []T, work func(name T) error) error {
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(maxParallelRequests)
	for _, name := range names {
		group.Go(func() error {
			if failed.Err() != nil {
				return nil //nolint:nilerr // the group has the first failure
			}
			return work(name)
		})
	}
	return group.Wait()
}

// fetchList puts the list of bundle in p.lists. A list that is missing or damaged counts as empty.
func (p *pull) fetchList(ctx context.Context, bundle string) error {
	held := p.known.get(bundle)
	if held == nil {
		data, err := p.from.download(ctx, listOf(bundle))
		if ignoreAbsent(err) != nil && !errors.Is(err, objects.ErrCorrupt) && !errors.Is(err, ErrWrongKey) {
			return err
		}
		held = decodeList(bundle, data)
		if held != nil {
			p.known.add(bundle, held)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lists[bundle] = held
	return nil
}

// downloadBundle fails with errBundleLost if the bucket does not have bundle.
func (b bucket) downloadBundle(ctx context.Context, bundle string) ([]byte, error) {
	data, err := b.download(ctx, remoteBundles+bundle)
	if errors.Is(err, fs.ErrNotExist) {
		err = objects.Corrupt("%w: %s; push the snapshot again", errBundleLost, remoteBundles+bundle)
	}
	return data, err
}

// fetchBundle adds the objects in bundle to the store. It commits after about each bundleSize bytes.
func (p *pull) fetchBundle(ctx context.Context, bundle string) error {
	data, err := p.from.downloadBundle(ctx, bundle)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.meter.Add(len(data))
	err = objects.ReadBlobs(bufio.NewReader(bytes.NewReader(data)), p.PutBlob)
	p.uncommitted += len(data)
	if p.uncommitted < bundleSize {
		return err
	}
	p.uncommitted = 0
	commitErr := p.Commit() // the objects before a damaged one are worth keeping too
	if err != nil {
		return err
	}
	return commitErr
}
