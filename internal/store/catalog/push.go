package catalog

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/store/objects"
)

const (
	// pushAttempts bounds how often a push starts again because a collection has expired its announcement.
	pushAttempts = 3
	// toleratedWaste is how many bytes of a reused bundle a snapshot may leave unused, however few bytes it does use.
	toleratedWaste = 32 << 10
)

// A push is one attempt to send a snapshot.
type push struct {
	*Tx
	to        bucket
	meter     *Meter
	announced *announcement
	// shelves has the sorted names on each shelf that the push has listed or started.
	shelves map[string][]string
	// needed are the bundles that the cover will name.
	needed map[string]bool
	// bundlesSent numbers the new bundles, and sent counts their bytes.
	bundlesSent int
	sent        int64
}

// Push sends the snapshot s, without the objects that the remote is known to have. It returns the bytes sent.
func (t *Tx) Push(ctx context.Context, s Snapshot, remote Remote) (sent int64, err error) {
	if err := t.completeMemory(ctx, s); err != nil {
		return 0, err
	}
	meter := t.Meter("push", s.ID[:12], Unknown)
	defer meter.End()
	for range pushAttempts {
		p := &push{
			Tx: t, to: bucket{remote, t.Catalog}, meter: meter,
			shelves: map[string][]string{}, needed: map[string]bool{},
		}
		err = p.send(ctx, s)
		sent += p.sent
		if !errors.Is(err, errPushExpired) {
			break
		}
	}
	return sent, err
}

// send makes one attempt at the push. After a failure the announcement stays, since a write that seemed to fail may yet
// arrive, and the next attempt can reuse the bundles that were sent.
func (p *push) send(ctx context.Context, s Snapshot) error {
	var cover bytes.Buffer
	if err := p.writeCover(&cover, s); err != nil {
		return err
	}
	if err := p.to.prepareToWrite(ctx); err != nil {
		return err
	}
	all, reusable, err := p.findReusable(ctx, s)
	if err != nil {
		return err
	}
	if p.announced, err = announce(ctx, p.to, slices.Sorted(maps.Keys(reusable))); err != nil {
		return err
	}
	if err := p.dropCondemned(ctx, reusable); err != nil {
		return err
	}
	missing, err := p.findMissing(ctx, all, reusable)
	if err != nil {
		return err
	}
	for len(missing) > 0 {
		if missing, err = p.sendBundle(ctx, missing); err != nil {
			return err
		}
	}
	for _, bundle := range slices.Sorted(maps.Keys(p.needed)) {
		cover.WriteString(bundle + "\n")
	}
	if err := p.announced.renew(ctx); err != nil {
		return err
	}
	if err := p.to.upload(ctx, remoteCovers+s.ID, cover.Bytes()); err != nil {
		return err
	}
	if err := p.announced.confirm(ctx); err != nil {
		return err
	}
	p.announced.withdraw(ctx)
	return nil
}

// findReusable returns the objects of s, and the known bundles that s could reuse. It leaves out a bundle of which the
// snapshot needs less than half. Otherwise one small file would keep each large bundle for ever, and a pull would
// fetch them all.
func (p *push) findReusable(ctx context.Context, s Snapshot) (all list, reusable map[string]bool, _ error) {
	if err := p.known.refresh(); err != nil {
		return nil, nil, err
	}
	used := map[string]int64{}
	err := p.eachObject(ctx, s, func(ref objects.Ref) error {
		all = append(all, ref)
		size, err := p.StoredSize(ref)
		for _, bundle := range p.known.holding(ref) {
			used[bundle] += size
		}
		return err
	})
	reusable = map[string]bool{}
	for bundle, size := range used {
		if waste := minSizeOf(bundle) - size; waste <= max(size, toleratedWaste) {
			reusable[bundle] = true
		}
	}
	return all, reusable, err
}

// dropCondemned takes out of reusable the bundles that a collection may be about to delete.
func (p *push) dropCondemned(ctx context.Context, reusable map[string]bool) error {
	if len(reusable) == 0 {
		return nil
	}
	notices, err := p.to.condemnations(ctx)
	if errors.Is(err, ErrWrongKey) || errors.Is(err, objects.ErrCorrupt) { // an unreadable notice could name any bundle
		clear(reusable)
		return nil
	}
	for _, bundles := range notices {
		for _, bundle := range bundles {
			delete(reusable, bundle)
		}
	}
	return err
}

// findMissing returns the objects in all that no reusable bundle in the bucket holds. It adds the bundles that hold
// the other objects to p.needed.
func (p *push) findMissing(ctx context.Context, all list, reusable map[string]bool) (missing list, _ error) {
	for _, ref := range all {
		isSent, err := p.reuseBundle(ctx, p.known.holding(ref), reusable)
		if err != nil {
			return nil, err
		}
		if !isSent {
			missing = append(missing, ref)
		}
	}
	return missing, nil
}

// reuseBundle makes sure that p.needed has one of holders, the bundles that hold an object. It reports false if
// the bucket has none that may be reused.
func (p *push) reuseBundle(ctx context.Context, holders []string, reusable map[string]bool) (found bool, _ error) {
	if slices.ContainsFunc(holders, func(bundle string) bool { return p.needed[bundle] }) {
		return true, nil
	}
	for _, bundle := range holders {
		if !reusable[bundle] {
			continue
		}
		isInBucket, err := p.isInBucket(ctx, bundle)
		if err != nil {
			return false, err
		}
		if isInBucket {
			p.needed[bundle] = true
			return true, nil
		}
	}
	return false, nil
}

// isInBucket reports whether the bucket has bundle. It lists each shelf only once.
func (p *push) isInBucket(ctx context.Context, bundle string) (_ bool, err error) {
	shelf := path.Dir(bundle)
	if _, isListed := p.shelves[shelf]; !isListed {
		p.shelves[shelf], err = p.to.list(ctx, remoteBundles+shelf+"/")
	}
	_, found := slices.BinarySearch(p.shelves[shelf], remoteBundles+bundle)
	return found, err
}

// nextName returns the name for a new bundle of the given size. It picks the fullest listed shelf that has room, so
// that a snapshot and its descendants use few shelves. A shelf that is listed as empty belongs to another bucket.
func (p *push) nextName(size int) string {
	var best string
	for shelf, names := range p.shelves {
		if isCollectable(shelf) && len(names) < shelfSize && len(names) > len(p.shelves[best]) {
			best = shelf
		}
	}
	// A bucket on a filesystem never deletes a shelf's directory, so a store starts few shelves.
	p.updateBucketTally(func(tally *bucketTally) {
		isFull := max(tally.Shelved, len(p.shelves[tally.Shelf])) >= shelfSize
		if best == "" && (isFull || !collectableShelf.MatchString(tally.Shelf)) {
			tally.Shelf = newShelf()
			tally.Shelved = 0
		}
		if best == "" || best == tally.Shelf {
			best = tally.Shelf
			tally.Shelved++
		}
		tally.Writes++
	})
	bundle := best + "/" + newBundleName(p.announced.id, p.bundlesSent, size)
	p.bundlesSent++
	// This leaves the names unsorted, which is harmless, since isInBucket is not called once sending has begun.
	p.shelves[best] = append(p.shelves[best], remoteBundles+bundle)
	return bundle
}

// sendBundle sends as many of the missing objects as fill one bundle, and returns the others.
func (p *push) sendBundle(ctx context.Context, missing list) (rest list, _ error) {
	if err := p.announced.renew(ctx); err != nil {
		return nil, err
	}
	var data bytes.Buffer
	for rest = missing; len(rest) > 0 && data.Len() < bundleSize; rest = rest[1:] {
		blob, err := p.GetBlob(rest[0])
		if err != nil {
			return nil, err
		}
		_ = objects.WriteBlob(&data, blob) // a buffer does not fail
	}
	_ = objects.WriteBlob(&data, objects.Blob{})
	bundle := p.nextName(data.Len())
	held := missing[:len(missing)-len(rest)]
	if err := p.to.upload(ctx, remoteBundles+bundle, data.Bytes()); err != nil {
		return nil, err
	}
	p.hasUsedBucket.Store(true)
	p.known.add(bundle, held) // the bundle can be reused even if its list is never sent, since a pull can do without
	p.needed[bundle] = true
	p.sent += int64(data.Len())
	p.meter.Add(data.Len())
	return rest, p.to.upload(ctx, listOf(bundle), held.encode(bundle))
}
