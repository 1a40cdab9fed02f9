package catalog

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/store/objects"
)

const (
	downloadsAtOnce = 8
	// pullAttempts bounds how often a pull starts again because the snapshot has moved to other bundles.
	pullAttempts = 5
)

var errBundleLost = errors.New("the remote store has lost")

// A pull is the fetching of one snapshot.
type pull struct {
	*Tx
	from  bucket
	meter *Meter

	// mu guards the session and the meter too, while downloads run.
	mu sync.Mutex
	// lists has those of the cover's bundles, or nil for one that the bucket has lost.
	lists       map[string]list
	uncommitted int
}

// Pull fetches what the store lacks of a snapshot. What has come is kept, so that a
// second attempt goes on from there.
func (t *Tx) Pull(ctx context.Context, id string, remote Remote) (Snapshot, error) {
	return t.pullWith(ctx, id, remote, t.addKept)
}

func (t *Tx) pullWith(ctx context.Context, id string, remote Remote, add func(s Snapshot, key []byte) error) (Snapshot, error) {
	if !IsID(id) {
		return Snapshot{}, fmt.Errorf("%w; a remote store needs the whole id", NotFound(id))
	}
	p := &pull{Tx: t, from: bucket{remote, t.Catalog}, meter: t.Meter("pull", id[:12], Unknown), lists: map[string]list{}}
	defer p.meter.End()
	var tried []string
	var failure error
	for range pullAttempts {
		s, key, bundles, err := p.fetchCover(ctx, id)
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
		_ = t.Commit() // or it is fetched again
		if !errors.Is(err, errBundleLost) {
			return s, err
		}
		// A collection takes a bundle only once the snapshot has been removed, or pushed again with other bundles.
		tried, failure = bundles, err
		clear(p.lists)
	}
	return Snapshot{}, failure
}

func (p *pull) fetchCover(ctx context.Context, id string) (s Snapshot, key []byte, bundles []string, err error) {
	if _, err := p.from.checkFormat(ctx); err != nil {
		return s, nil, nil, err
	}
	cover, err := p.from.download(ctx, remoteCovers+id)
	if errors.Is(err, fs.ErrNotExist) { // or the bucket itself does not exist, which only the cause tells
		err = fmt.Errorf("%w in the remote store (%s)", NotFound(id), err.Error())
	}
	if err != nil {
		return s, nil, nil, err
	}
	r := bufio.NewReader(bytes.NewReader(cover))
	if s, key, bundles, err = parseRemoteCover(id, r); err == nil && s.Memory != nil {
		_, err = p.Unwrap(s, key)
	}
	return s, key, bundles, err
}

// parseRemoteCover reads the cover that a bucket has under an id.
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
	case lines.Err() != nil, slices.ContainsFunc(bundles, isNoBundle):
		err = objects.Corrupt("snapshot %.12s in the remote store names its bundles wrongly", id)
	}
	return s, key, bundles, err
}

// fetchObjects first takes the bundles of which the store has nothing, since each holds
// something that is needed. Only a walk can tell which of the others do.
func (p *pull) fetchObjects(ctx context.Context, s Snapshot, bundles []string) error {
	err := sideBySide(bundles, func(bundle string) error {
		if isNew, err := p.fetchList(ctx, bundle); !isNew || err != nil {
			return err
		}
		return p.fetchBundle(ctx, bundle)
	})
	if err != nil {
		return err
	}
	where := map[objects.Ref]string{}
	for bundle, held := range p.lists {
		for _, ref := range held {
			where[ref] = bundle
		}
	}
	return p.eachObject(ctx, s, func(ref objects.Ref) error {
		has, err := p.Has(ref)
		if !has && err == nil && where[ref] != "" {
			if err = p.fetchBundle(ctx, where[ref]); err == nil {
				has, err = p.Has(ref)
			}
		}
		if !has && err == nil {
			return objects.Corrupt("the remote store lacks object %.12s", ref)
		}
		return err
	})
}

// sideBySide starts no more after a failure, but lets those finish that have started.
func sideBySide(bundles []string, fetch func(string) error) error {
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(downloadsAtOnce)
	for _, bundle := range bundles {
		group.Go(func() error {
			if failed.Err() != nil {
				return nil //nolint:nilerr // the group has the first failure
			}
			return fetch(bundle)
		})
	}
	return group.Wait()
}

// fetchList reports whether the store has none of a bundle's objects, as far as can be told.
func (p *pull) fetchList(ctx context.Context, bundle string) (isNew bool, _ error) {
	held := p.known.get(bundle)
	if held == nil {
		data, err := p.from.download(ctx, listOf(bundle))
		if ignoreAbsent(err) != nil && !errors.Is(err, objects.ErrCorrupt) && !errors.Is(err, ErrWrongKey) {
			return false, err
		}
		if held = decodeList(bundle, data); held != nil {
			p.known.add(bundle, held)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lists[bundle] = held
	for _, ref := range held {
		if has, err := p.Has(ref); has || err != nil {
			return false, err
		}
	}
	return true, nil
}

func (p *pull) fetchBundle(ctx context.Context, bundle string) error {
	data, err := p.from.download(ctx, remoteBundles+bundle)
	if errors.Is(err, fs.ErrNotExist) {
		err = objects.Corrupt("%w %s; push the snapshot again", errBundleLost, remoteBundles+bundle)
	}
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.meter.Add(len(data))
	err = objects.ReadBlobs(bufio.NewReader(bytes.NewReader(data)), p.PutBlob)
	if p.uncommitted += len(data); p.uncommitted >= bundleSize {
		p.uncommitted, err = 0, cmp.Or(err, p.Commit())
	}
	return err
}
