package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	// tallyFile says what the last collection left, so that any process can tell when the next is worth its cost.
	tallyFile = "collected"
	// collectingLock lets one process at a time wait for an automatic collection.
	collectingLock = "collecting.lock"

	// A store is due when it has grown by half, and by at least leastGrowth. So the time that goes into
	// collections is in proportion to the bytes that are written.
	leastGrowth = 8 << 20
	// It is due too with so many more packs, each of which slows the first read of every process, or checkouts.
	mostNewPacks     = 128
	mostNewCheckouts = 3
	// restFactor keeps the collections that no growth pays for to a tenth of the time.
	restFactor = 10
)

// A census is what a listing of the store's directories shows.
type census struct {
	Bytes     int64 `json:"bytes"`
	Packs     int   `json:"packs"`
	Snapshots int   `json:"snapshots"`
	Checkouts int   `json:"checkouts"`
}

// A tally is only a hint, so one that is missing or unreadable counts as zero.
type tally struct {
	Left census `json:"left"`
	// Ended is when the last attempt did, and Rest how long the next should wait.
	Ended  time.Time     `json:"ended"`
	Rest   time.Duration `json:"rest"`
	Failed bool          `json:"failed,omitzero"`
}

func (c *Catalog) takeCensus() census {
	var now census
	now.Packs, now.Bytes = c.objects.Size()
	now.Snapshots = countFiles(filepath.Join(c.dir, manifestsDir), manifestSuffix)
	now.Checkouts = countFiles(filepath.Join(c.dir, checkoutsDir), lockSuffix)
	return now
}

func countFiles(dir, suffix string) (count int) {
	entries, _ := os.ReadDir(dir) // the store may not have been made yet
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), suffix) {
			count++
		}
	}
	return count
}

func (c *Catalog) readHint(name string, into any) {
	text, _ := os.ReadFile(filepath.Join(c.dir, name)) // there may be none
	_ = json.Unmarshal(text, into)                     // it then stays zero
}

// writeHint ignores a failure, which only makes the next collection come sooner.
func (c *Catalog) writeHint(name string, value any) {
	if text, err := json.Marshal(value); err == nil {
		_ = hostfs.WriteFile(filepath.Join(c.dir, name), text)
	}
}

// IsDue reports whether enough has changed since the last collection to pay for another. It reads no object.
func (c *Catalog) IsDue() bool {
	var last tally
	c.readHint(tallyFile, &last)
	isResting := time.Since(last.Ended).Abs() < last.Rest
	if isResting && last.Failed {
		return false
	}
	now := c.takeCensus()
	if now.Bytes-last.Left.Bytes >= max(leastGrowth, last.Left.Bytes/2) {
		return true
	}
	if isResting {
		return false
	}
	return now.Packs-last.Left.Packs >= mostNewPacks ||
		now.Checkouts-last.Left.Checkouts >= mostNewCheckouts ||
		now.Snapshots < last.Left.Snapshots
}

// Tidy is the collection that a manager makes by itself. It waits at most patience for the saves and
// reads in progress, and does not rewrite a pack for a little garbage. If another process is at the
// same work, it does nothing.
func (c *Catalog) Tidy(ctx context.Context, before time.Time, patience time.Duration) error {
	lock, err := hostfs.TryLock(filepath.Join(c.dir, collectingLock))
	if lock == nil {
		return ignoreAbsent(err)
	}
	defer hostfs.RemoveLock(lock)

	began := time.Now()
	_, err = c.collect(ctx, collection{before: before, patience: patience, isThrifty: true})
	if err != nil && !errors.Is(ctx.Err(), context.Canceled) {
		// Without a rest, every run would wait for a busy store, or fail on a damaged one, again.
		var last tally
		c.readHint(tallyFile, &last)
		last.Ended, last.Rest, last.Failed = time.Now(), restFactor*time.Since(began), true
		c.writeHint(tallyFile, last)
	}
	if errors.Is(err, errBusy) {
		return nil
	}
	return err
}

// DiskUsage estimates the bytes that the store takes, from its packs and from the totals of the trees
// that are checked out.
func (t *Tx) DiskUsage() (int64, error) {
	_, total := t.objects.Size()
	refs, err := t.checkedOut()
	if err != nil {
		return 0, err
	}
	for _, ref := range refs {
		if _, err := os.Stat(t.checkout(ref)); !errors.Is(err, fs.ErrNotExist) {
			total += t.checkoutSize(ref)
		}
	}
	return total, nil
}
