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
	// tallyFile holds the tally, by which any process can tell when the next collection is worth its cost.
	tallyFile = "collected"
	// collectingLock lets only one process at a time run an automatic collection.
	collectingLock = "collecting.lock"

	// A store is due for collection when it has grown by half, and by at least minGrowth. So the time that
	// collections take is in proportion to the bytes that are written.
	minGrowth = 8 << 20
	// A store is also due with this many new packs, each of which slows the first read of every process, or with this
	// many new checkouts.
	maxNewPacks     = 128
	maxNewCheckouts = 3
	// cooldownFactor keeps the collections that are not due to growth to a tenth of the time.
	cooldownFactor = 10
)

// An inventory counts the contents of a store, from listings of its directories.
type inventory struct {
	Bytes     int64 `json:"bytes"`
	Packs     int   `json:"packs"`
	Snapshots int   `json:"snapshots"`
	Checkouts int   `json:"checkouts"`
}

// A tally describes the last collection. It is only a hint, so a missing or unreadable tally counts as zero.
type tally struct {
	// Left is what the last successful collection left in the store.
	Left inventory `json:"left"`
	// Ended is when the last attempt ended, and Cooldown is how long the next should wait.
	Ended    time.Time     `json:"ended"`
	Cooldown time.Duration `json:"rest"`
	Failed   bool          `json:"failed,omitzero"`
}

// takeInventory counts what the store holds now.
func (c *Catalog) takeInventory() inventory {
	var now inventory
	now.Packs, now.Bytes = c.objects.Size()
	now.Snapshots = countFiles(filepath.Join(c.dir, manifestsDir), manifestSuffix)
	now.Checkouts = countFiles(filepath.Join(c.dir, checkoutsDir), lockSuffix)
	return now
}

// countFiles counts the names in dir that end in suffix.
func countFiles(dir, suffix string) (count int) {
	entries, _ := os.ReadDir(dir) // the store may not have been made yet
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), suffix) {
			count++
		}
	}
	return count
}

// readHint decodes the JSON in the store's file name. If the file is missing or malformed, into stays as it is.
func (c *Catalog) readHint(name string, into any) {
	text, _ := os.ReadFile(filepath.Join(c.dir, name))
	_ = json.Unmarshal(text, into)
}

// writeHint is the reverse of readHint. It ignores a failure, which only makes the next collection come sooner.
func (c *Catalog) writeHint(name string, value any) {
	if text, err := json.Marshal(value); err == nil {
		_ = hostfs.WriteFile(filepath.Join(c.dir, name), text)
	}
}

// IsDue reports whether enough has changed since the last collection to justify another. It reads no object.
func (c *Catalog) IsDue() bool {
	var last tally
	c.readHint(tallyFile, &last)
	isCoolingDown := time.Since(last.Ended).Abs() < last.Cooldown
	if isCoolingDown && last.Failed {
		return false
	}
	now := c.takeInventory()
	if now.Bytes-last.Left.Bytes >= max(minGrowth, last.Left.Bytes/2) {
		return true
	}
	if isCoolingDown {
		return false
	}
	return now.Packs-last.Left.Packs >= maxNewPacks ||
		now.Checkouts-last.Left.Checkouts >= maxNewCheckouts ||
		now.Snapshots < last.Left.Snapshots
}

// AutoCollect is the automatic form of Collect. It waits at most maxWait for the saves and reads in progress, and does
// not rewrite a pack that has little garbage. If another process is running AutoCollect, it does nothing.
func (c *Catalog) AutoCollect(ctx context.Context, before time.Time, maxWait time.Duration) error {
	lock, err := hostfs.TryLock(filepath.Join(c.dir, collectingLock))
	if lock == nil {
		return ignoreAbsent(err)
	}
	defer hostfs.RemoveLock(lock)

	began := time.Now()
	_, err = c.collect(ctx, collectOptions{before: before, maxWait: maxWait, keepsMostlyLivePacks: true})
	if err != nil && !errors.Is(ctx.Err(), context.Canceled) {
		// Without a cooldown, every run would again wait for a busy store, or fail on a damaged one.
		var last tally
		c.readHint(tallyFile, &last)
		last.Ended = time.Now()
		last.Cooldown = cooldownFactor * time.Since(began)
		last.Failed = true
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
