package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"time"
)

const (
	// bucketTallyFile is what this store has done to its bucket since that was last collected.
	bucketTallyFile = "bucket"
	// remoteTally says when any machine last collected the bucket by itself.
	remoteTally = "collected"

	// A bucket is due once this store has sent it leastNewBundles, and half as many as it had names to keep.
	leastNewBundles = 8
	// It is due after any write too, once it has rested for leastBucketRest, and for bucketRestFactor
	// times as long as its last collection took.
	leastBucketRest  = 5 * time.Minute
	bucketRestFactor = 100
	mostBucketRest   = 24 * time.Hour
)

// A lastCollection is that of a bucket.
type lastCollection struct {
	Ended time.Time     `json:"ended"`
	Rest  time.Duration `json:"rest"`
	Kept  int           `json:"kept"`
}

func (l lastCollection) isResting() bool { return time.Since(l.Ended).Abs() < l.Rest }

// A bucketTally is only a hint, so an update that another process overwrites does no harm.
type bucketTally struct {
	Last   lastCollection `json:"last"`
	Failed bool           `json:"failed,omitzero"`
	// Writes counts the bundles sent and the covers deleted since then.
	Writes int `json:"writes"`
	// Shelf is for a push that draws on no shelf with room, and Shelved counts the bundles sent there.
	Shelf   string `json:"shelf,omitzero"`
	Shelved int    `json:"shelved,omitzero"`
}

func (c *Catalog) updateBucketTally(change func(*bucketTally)) {
	c.tallying.Lock()
	defer c.tallying.Unlock()
	var tally bucketTally
	c.readHint(bucketTallyFile, &tally)
	change(&tally)
	c.writeHint(bucketTallyFile, tally)
}

func (c *Catalog) countBucketWrite() {
	c.hasUsedBucket.Store(true)
	c.updateBucketTally(func(tally *bucketTally) { tally.Writes++ })
}

// TidyBucket collects a bucket if that is due. It makes no request unless this Catalog has written to
// a bucket, so a program that only reads never waits for one that is out of reach.
func (c *Catalog) TidyBucket(ctx context.Context, remote Remote) error {
	if !c.hasUsedBucket.Load() {
		return nil
	}
	var tally bucketTally
	c.readHint(bucketTallyFile, &tally)
	hasGrown := func() bool { return !tally.Failed && tally.Writes >= max(leastNewBundles, tally.Last.Kept/2) }
	if tally.Writes == 0 || tally.Last.isResting() && !hasGrown() {
		return nil
	}

	// Another machine may have done it. Without that news, each new machine would begin with a collection.
	b := bucket{remote, c}
	began := time.Now()
	var others lastCollection
	if text, err := b.download(ctx, remoteTally); err == nil && json.Unmarshal(text, &others) == nil {
		tally.Last = others
	}
	if tally.Last.isResting() && !hasGrown() {
		c.updateBucketTally(func(stored *bucketTally) { stored.Last = tally.Last })
		return nil
	}

	collected, err := c.CollectBucket(ctx, remote)
	if errors.Is(ctx.Err(), context.Canceled) {
		return err
	}
	rest := min(max(leastBucketRest, bucketRestFactor*time.Since(began)), mostBucketRest)
	last := lastCollection{Ended: time.Now(), Rest: rest, Kept: collected.kept}
	c.updateBucketTally(func(stored *bucketTally) {
		stored.Last, stored.Failed = last, err != nil
		if err == nil {
			stored.Writes = max(0, stored.Writes-tally.Writes)
		}
	})
	if err != nil {
		return err
	}
	text, err := json.Marshal(last)
	if err != nil {
		return err
	}
	return b.upload(ctx, remoteTally, text)
}
