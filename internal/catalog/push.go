package catalog

import (
	"bytes"
	"context"
	"maps"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/objects"
)

// A push is the sending of one snapshot.
type push struct {
	*Tx
	to    bucket
	meter *Meter
	// shelves has the sorted names on each that has been listed, or started.
	shelves map[string][]string
	// needed are the bundles that the cover will name.
	needed map[string]bool
	sent   int64
}

// Push sends what this store does not know the remote to have of a snapshot, and returns how many bytes that was.
func (t *Tx) Push(ctx context.Context, s Snapshot, remote Remote) (sent int64, _ error) {
	p := &push{
		Tx: t, to: bucket{remote, t.Catalog}, meter: t.Meter("push", s.ID[:12], Unknown),
		shelves: map[string][]string{}, needed: map[string]bool{},
	}
	defer p.meter.End()
	var cover bytes.Buffer
	if err := t.writeCover(&cover, s); err != nil {
		return 0, err
	}
	if err := p.to.claim(ctx); err != nil {
		return 0, err
	}
	missing, err := p.findMissing(ctx, s)
	for len(missing) > 0 && err == nil {
		missing, err = p.sendBundle(ctx, missing)
	}
	if err != nil {
		return p.sent, err
	}
	for _, bundle := range slices.Sorted(maps.Keys(p.needed)) {
		cover.WriteString(bundle + "\n")
	}
	return p.sent, p.to.upload(ctx, remoteCovers+s.ID, cover.Bytes())
}

func (p *push) findMissing(ctx context.Context, s Snapshot) (missing list, _ error) {
	if err := p.known.refresh(); err != nil {
		return nil, err
	}
	err := p.eachObject(ctx, s, func(ref objects.Ref) error {
		holders := p.known.holding(ref)
		if slices.ContainsFunc(holders, func(bundle string) bool { return p.needed[bundle] }) {
			return nil
		}
		for _, bundle := range holders {
			if isThere, err := p.isThere(ctx, bundle); isThere || err != nil {
				p.needed[bundle] = true
				return err
			}
		}
		missing = append(missing, ref)
		return nil
	})
	return missing, err
}

func (p *push) isThere(ctx context.Context, bundle string) (_ bool, err error) {
	shelf := path.Dir(bundle)
	if _, isListed := p.shelves[shelf]; !isListed {
		p.shelves[shelf], err = p.to.list(ctx, remoteBundles+shelf+"/")
	}
	_, found := slices.BinarySearch(p.shelves[shelf], remoteBundles+bundle)
	return found, err
}

// nextName is on the fullest shelf that has room, so that a lineage keeps to few. An empty one is another bucket's.
func (p *push) nextName() string {
	best := randomName()
	for shelf, names := range p.shelves {
		if len(names) < shelfSize && len(names) > len(p.shelves[best]) {
			best = shelf
		}
	}
	bundle := best + "/" + randomName()
	p.shelves[best] = append(p.shelves[best], remoteBundles+bundle) // nothing is searched for any more
	return bundle
}

// sendBundle sends as many objects as fill one, and returns the others.
func (p *push) sendBundle(ctx context.Context, missing list) (rest list, _ error) {
	var data bytes.Buffer
	for rest = missing; len(rest) > 0 && data.Len() < bundleSize; rest = rest[1:] {
		blob, err := p.GetBlob(rest[0])
		if err != nil {
			return nil, err
		}
		_ = objects.WriteBlob(&data, blob) // a buffer does not fail
	}
	_ = objects.WriteBlob(&data, objects.Blob{})
	bundle, held := p.nextName(), missing[:len(missing)-len(rest)]
	if err := p.to.upload(ctx, remoteBundles+bundle, data.Bytes()); err != nil {
		return nil, err
	}
	p.known.add(bundle, held) // now, since a pull can do without the list
	p.needed[bundle], p.sent = true, p.sent+int64(data.Len())
	p.meter.Add(data.Len())
	return rest, p.to.upload(ctx, remoteLists+bundle, held.encode(bundle))
}
