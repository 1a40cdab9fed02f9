package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"time"
)

const (
	// bucketTallyFile is the local file that holds the store's bucketTally.
	bucketTallyFile = "bucket"
	// remoteTally is the bucket's file that holds the lastCollection of any machine.
	remoteTally = "collected"

	// A bucket is due for collection once this store has made minNewBundles writes to it, and half as many writes as
	// the last collection kept covers and bundles.
	minNewBundles = 8
	// A bucket is also due after any write, once the cooldown has passed. The cooldown is bucketCooldownFactor times as
	// long as the last collection took, within these two bounds.
	minBucketCooldown    = 5 * time.Minute
	bucketCooldownFactor = 100
	maxBucketCooldown    = 24 * time.Hour
)

// A lastCollection describes the last automatic collection of a bucket.
type lastCollection struct {
	Ended    time.Time     `json:"ended"`
	Cooldown time.Duration `json:"rest"`
	Kept     int           `json:"kept"`
}

// isCoolingDown reports whether the cooldown after the collection is still running.
func (l lastCollection) isCoolingDown() bool { return time.Since(l.Ended).Abs() < l.Cooldown }

// A bucketTally counts what this store has done to its bucket since the last collection. The tally is only a hint,
// so no harm is done if another process overwrites an update.
type bucketTally struct {
	Last   lastCollection `json:"last"`
	Failed bool           `json:"failed,omitzero"`
	// Writes counts the bundles sent and the covers deleted since the last collection.
	Writes int `json:"writes"`
	// Shelf takes the bundles of a push that reuses no shelf with room. Shelved counts the bundles sent there.
	Shelf   string `json:"shelf,omitzero"`
	Shelved int    `json:"shelved,omitzero"`
}

// isDue reports whether the bucket should be collected now.
func (t bucketTally) isDue() bool {
	hasGrown := !t.Failed && t.Writes >= max(minNewBundles, t.Last.Kept/2)
	return t.Writes != 0 && (hasGrown || !t.Last.isCoolingDown())
}

// updateBucketTally reads the tally, applies change, and writes the tally back.
func (c *Catalog) updateBucketTally(change func(*bucketTally)) {
	c.tallyMu.Lock()
	defer c.tallyMu.Unlock()
	var tally bucketTally
	c.readHint(bucketTallyFile, &tally)
	change(&tally)
	c.writeHint(bucketTallyFile, tally)
}

// countBucketWrite adds one write to the tally.
func (c *Catalog) countBucketWrite() {
	c.hasUsedBucket.Store(true)
	c.updateBucketTally(func(tally *bucketTally) { tally.Writes++ })
}

// AutoCollectBucket collects a bucket if that is due. It makes no request unless this Catalog has written to
// a bucket, so a program that only reads never waits for one that is out of reach.
func (c *Catalog) AutoCollectBucket(ctx context.Context, remote Remote) error {
	if !c.hasUsedBucket.Load() {
		return nil
	}
	var tally bucketTally
	c.readHint(bucketTallyFile, &tally)
	if !tally.isDue() {
		return nil
	}

	// Another machine may have collected the bucket. Without this check, each new machine would begin with a collection.
	b := bucket{remote, c}
	began := time.Now()
	var others lastCollection
	if text, err := b.download(ctx, remoteTally); err == nil && json.Unmarshal(text, &others) == nil {
		tally.Last = others
	}
	if !tally.isDue() {
		c.updateBucketTally(func(stored *bucketTally) { stored.Last = tally.Last })
		return nil
	}

	collected, err := c.CollectBucket(ctx, remote)
	if errors.Is(ctx.Err(), context.Canceled) {
		return err
	}
	cooldown := min(max(minBucketCooldown, bucketCooldownFactor*time.Since(began)), maxBucketCooldown)
	last := lastCollection{Ended: time.Now(), Cooldown: cooldown, Kept: collected.kept}
	c.updateBucketTally(func(stored *bucketTally) {
		stored.Last = last
		stored.Failed = err != nil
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
