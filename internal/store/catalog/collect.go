package catalog

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A checkout that no sandbox uses is idle. An idle checkout can be made again, so few are kept.
const (
	// checkoutRetention is how long an idle checkout stays after its last use.
	checkoutRetention = 7 * 24 * time.Hour
	// newestCheckouts is how many of the latest idle checkouts stay whatever their size.
	newestCheckouts = 2
	// Older ones stay while all together take at most checkoutFactor times the packs' size, or minCheckoutRoom.
	checkoutFactor  = 3
	minCheckoutRoom = 64 << 20
)

var errBusy = errors.New("the store had no moment without a save or a read")

// An outcome is the snapshots that a collection deleted, and the bytes that it freed.
type outcome struct {
	expired []string
	freed   int64
}

// collectOptions adjust a collection.
type collectOptions struct {
	// before is the time at which retention ends: a snapshot that was last used earlier has expired.
	before time.Time
	// maxWait, if set, bounds the wait for saves and reads in progress.
	maxWait time.Duration
	// keepsMostlyLivePacks leaves the packs that have little garbage.
	keepsMostlyLivePacks bool
}

// Collect deletes the snapshots that are loose or were last used before the given time, unless they are pinned or
// needed. It then deletes the objects and checkouts that no snapshot or sandbox needs.
func (c *Catalog) Collect(ctx context.Context, before time.Time) (expired []string, freed int64, err error) {
	collected, err := c.collect(ctx, collectOptions{before: before})
	return collected.expired, collected.freed, err
}

// collect runs one collection in an exclusive Tx.
func (c *Catalog) collect(ctx context.Context, how collectOptions) (collected outcome, _ error) {
	begin := func(ctx context.Context) (*objects.Session, error) { return c.beginAlone(ctx, how.maxWait) }
	err := c.within(ctx, begin, func(t *Tx) (err error) {
		collected, err = t.markAndSweep(ctx, how)
		return err
	})
	notesErr := c.SweepNotes()
	return collected, errors.Join(err, notesErr)
}

// beginAlone starts an exclusive session. If maxWait is set and passes first, it returns errBusy.
func (c *Catalog) beginAlone(ctx context.Context, maxWait time.Duration) (*objects.Session, error) {
	if maxWait == 0 {
		return c.objects.BeginAlone(ctx)
	}
	waiting, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	session, err := c.objects.BeginAlone(waiting)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return nil, errBusy
	}
	return session, err
}

// markAndSweep deletes the expired snapshots, marks the objects that are still needed, and deletes the others.
// The Tx must be exclusive.
func (t *Tx) markAndSweep(ctx context.Context, how collectOptions) (collected outcome, err error) {
	began := time.Now()
	// Another process may have saved its trees under higher limits.
	t.Limits = merkle.Limits{Entries: math.MaxInt64, Bytes: math.MaxInt64}
	var marker merkle.Marker
	idle, err := t.markCheckouts(ctx, &marker)
	if err != nil {
		return collected, err
	}
	if collected.expired, err = t.expireOrMark(ctx, how.before, &marker); err != nil {
		return collected, err
	}
	// The writers' trees come last. A failure to mark one is ignored, and leaves the marker with half of a tree, whose
	// directories it would skip in any later tree.
	t.markWritersTrees(ctx, &marker)
	if ctx.Err() != nil {
		return collected, ctx.Err()
	}
	marking := time.Since(began)

	errs := []error{t.removeStrays()}
	errs = append(errs, t.known.prune(marker.Seen))
	// Stale checkouts go before the sweep, which may need their room.
	idle, err = t.evictStale(idle, marker.Seen)
	errs = append(errs, err)
	sweep := t.Sweep
	if how.keepsMostlyLivePacks {
		sweep = t.SweepMost
	}
	collected.freed, err = sweep(ctx, marker.Seen)
	if err != nil {
		return collected, errors.Join(append(errs, err)...)
	}
	errs = append(errs, t.evictSurplus(idle))
	t.writeHint(tallyFile, tally{Left: t.takeInventory(), Ended: time.Now(), Cooldown: cooldownFactor * marking})
	return collected, errors.Join(errs...)
}

// expireOrMark deletes each snapshot that has expired, and marks the objects of the others.
func (t *Tx) expireOrMark(ctx context.Context, before time.Time, marker *merkle.Marker) (expired []string, _ error) {
	heads, headsErr := t.Heads()
	ids, idsErr := t.IDs()
	// A power cut must not bring back a head whose save has been deleted.
	syncErr := hostfs.SyncDir(filepath.Join(t.dir, headsDir))
	if err := errors.Join(headsErr, idsErr, syncErr); err != nil {
		return nil, err
	}
	for _, id := range ids {
		if _, err := t.Load(id); isNewerFormat(err) {
			return nil, fmt.Errorf("nothing is collected: %w", err)
		}
	}
	needed := t.Needed(heads)
	for _, id := range ids {
		lastUsed, pinned := t.LastUseAndPin(id)
		isUnwanted := !pinned && !needed[id] && (lastUsed.Before(before) || t.isLoose(id))
		if isUnwanted && t.Delete(id) == nil {
			expired = append(expired, id)
			continue
		}
		if err := t.markSnapshot(ctx, id, marker); err != nil {
			// The objects that the snapshot needs are not known, so no object is safe to delete.
			return expired, fmt.Errorf("snapshot %.12s must be removed before anything is collected: %w", id, err)
		}
	}
	// A power cut must not bring back a manifest whose objects have been deleted.
	return expired, hostfs.SyncDir(filepath.Join(t.dir, manifestsDir))
}

// markSnapshot marks the objects of every tree of the snapshot id.
func (t *Tx) markSnapshot(ctx context.Context, id string, marker *merkle.Marker) error {
	s, err := t.Load(id)
	if err != nil {
		return err
	}
	for _, ref := range s.Trees() {
		if err := marker.Mark(ctx, t.Forest, ref); err != nil {
			return err
		}
	}
	return nil
}

// checkedOut lists the trees that have a checkout's lock file, with or without the directory.
func (t *Tx) checkedOut() (refs []objects.Ref, _ error) {
	entries, err := os.ReadDir(filepath.Join(t.dir, checkoutsDir))
	for _, entry := range entries {
		var ref objects.Ref
		name, isLock := strings.CutSuffix(entry.Name(), lockSuffix)
		if isLock && ref.UnmarshalText([]byte(name)) == nil {
			refs = append(refs, ref)
		}
	}
	return refs, err
}

// markCheckouts marks the trees that running sandboxes use, and returns the idle checkouts that have no hold.
func (t *Tx) markCheckouts(ctx context.Context, marker *merkle.Marker) (idle []objects.Ref, _ error) {
	held, err := t.heldTrees()
	if err != nil {
		return nil, err
	}
	refs, err := t.checkedOut()
	for _, ref := range refs {
		lock := flock.New(t.checkout(ref) + lockSuffix)
		isFree, lockErr := lock.TryLock()
		lock.Close()
		switch {
		case !isFree:
			markErr := marker.Mark(ctx, t.Forest, ref)
			err = errors.Join(err, lockErr, markErr)
		case !held[ref]:
			idle = append(idle, ref)
		}
	}
	return idle, err
}

// checkoutLastUsed returns when the checkout of ref was last used, or the zero time if it has no directory.
func (t *Tx) checkoutLastUsed(ref objects.Ref) time.Time {
	info, err := os.Stat(t.checkout(ref))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// checkoutSize estimates the disk space of the checkout of ref, with half a block of waste for each entry.
func (t *Tx) checkoutSize(ref objects.Ref) int64 {
	top, _ := t.Top(ref) // a tree that has been deleted counts as empty
	return top.Below.Bytes + top.Below.Entries*2048
}

// evictStale deletes the idle checkouts whose trees are not live, or that have not been used for checkoutRetention.
// It returns the others.
func (t *Tx) evictStale(idle []objects.Ref, live map[objects.Ref]bool) (left []objects.Ref, err error) {
	for _, ref := range idle {
		if live[ref] && time.Since(t.checkoutLastUsed(ref)) < checkoutRetention {
			left = append(left, ref)
		} else {
			err = errors.Join(err, t.evictWithLocks(ref))
		}
	}
	return left, err
}

// evictSurplus deletes the idle checkouts that were used longest ago, until the rest fit. Snapshots share their
// contents but checkouts do not, so each version of a project would otherwise cost a whole copy.
func (t *Tx) evictSurplus(idle []objects.Ref) (err error) {
	slices.SortFunc(idle, func(a, b objects.Ref) int { return t.checkoutLastUsed(b).Compare(t.checkoutLastUsed(a)) })
	_, packed := t.objects.Size()
	room := max(minCheckoutRoom, checkoutFactor*packed)
	for i, ref := range idle {
		room -= t.checkoutSize(ref)
		if room < 0 && i >= newestCheckouts {
			err = errors.Join(err, t.evictWithLocks(ref))
		}
	}
	return err
}

// evictWithLocks deletes a checkout and its lock files. The Tx must be exclusive, so that no other process is about
// to take those locks.
func (t *Tx) evictWithLocks(ref objects.Ref) error {
	if err := t.Evict(ref); err != nil {
		return err
	}
	path := t.checkout(ref)
	makingErr := ignoreAbsent(os.Remove(path + makingSuffix))
	lockErr := os.Remove(path + lockSuffix)
	return errors.Join(makingErr, lockErr)
}

// removeStrays deletes what interrupted work has left: temporary files, keys and loose marks without a manifest, and
// half-deleted checkouts.
func (t *Tx) removeStrays() error {
	errs := []error{cache.SweepDrafts(t.dir)}
	for _, dir := range []string{manifestsDir, headsDir, checkoutsDir} {
		entries, err := os.ReadDir(filepath.Join(t.dir, dir))
		errs = append(errs, err)
		for _, entry := range entries {
			path := filepath.Join(t.dir, dir, entry.Name())
			id := strings.TrimSuffix(strings.TrimSuffix(entry.Name(), keySuffix), looseSuffix)
			_, err := os.Stat(t.file(id, manifestSuffix))
			lacksManifest := id != entry.Name() && os.IsNotExist(err)
			switch {
			case dir == headsDir && mayBeInUse(entry):
			case lacksManifest, strings.Contains(id, hostfs.DraftMark):
				errs = append(errs, erase(path))
			case strings.Contains(id, trashSuffix):
				errs = append(errs, hostfs.RemoveAll(path))
			}
		}
	}
	return errors.Join(errs...)
}

// mayBeInUse reports whether a file beside the heads is recent. A name's holder writes its marks with no session, so a
// collection cannot otherwise tell one that is being written from one that was abandoned.
func mayBeInUse(entry os.DirEntry) bool {
	info, err := entry.Info()
	return err != nil || time.Since(info.ModTime()) < time.Hour
}
