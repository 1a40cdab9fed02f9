package catalog

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A checkout that no sandbox uses can be made again, so few are kept.
const (
	// keepCheckouts is how long one stays after its last use.
	keepCheckouts = 7 * 24 * time.Hour
	// The newestCheckouts stay whatever their size.
	newestCheckouts = 2
	// Older ones stay while all together take at most checkoutFactor times the packs, or leastCheckoutRoom.
	checkoutFactor    = 3
	leastCheckoutRoom = 64 << 20
)

var errBusy = errors.New("the store had no moment without a save or a read")

// An outcome is what a collection deleted.
type outcome struct {
	expired []string
	freed   int64
}

// A collection says how to collect.
type collection struct {
	// before is the last use below which a snapshot has expired.
	before time.Time
	// patience, if set, bounds the wait for saves and reads in progress.
	patience time.Duration
	// isThrifty leaves the packs that have little garbage.
	isThrifty bool
}

// Collect deletes the snapshots that are loose or were last used before a time, and that nothing
// spares, and then all that no snapshot or sandbox needs.
func (c *Catalog) Collect(ctx context.Context, before time.Time) (expired []string, freed int64, err error) {
	collected, err := c.collect(ctx, collection{before: before})
	return collected.expired, collected.freed, err
}

func (c *Catalog) collect(ctx context.Context, how collection) (collected outcome, _ error) {
	begin := func(ctx context.Context) (*objects.Session, error) { return c.beginAlone(ctx, how.patience) }
	err := c.within(ctx, begin, func(t *Tx) (err error) {
		collected, err = t.markAndSweep(ctx, how)
		return err
	})
	return collected, errors.Join(err, c.SweepNotes())
}

func (c *Catalog) beginAlone(ctx context.Context, patience time.Duration) (*objects.Session, error) {
	if patience == 0 {
		return c.objects.BeginAlone(ctx)
	}
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	session, err := c.objects.BeginAlone(waiting)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return nil, errBusy
	}
	return session, err
}

func (t *Tx) markAndSweep(ctx context.Context, how collection) (collected outcome, err error) {
	began := time.Now()
	t.Limits = merkle.Limits{Entries: 1<<63 - 1, Bytes: 1<<63 - 1} // another process may have had higher ones
	var marker merkle.Marker
	idle, err := t.markCheckouts(ctx, &marker)
	if err != nil {
		return collected, err
	}
	if collected.expired, err = t.expireOrMark(ctx, how.before, &marker); err != nil {
		return collected, err
	}
	// These come last, since a failure among them is ignored, and leaves the marker with half of a tree.
	t.markWritersTrees(ctx, &marker)
	if ctx.Err() != nil {
		return collected, ctx.Err()
	}
	marking := time.Since(began)

	errs := []error{t.removeStrays(), t.known.prune(marker.Seen)}
	// Stale checkouts go before the sweep, which may need their room.
	idle, err = t.evictStale(idle, marker.Seen)
	errs = append(errs, err)
	sweep := t.Sweep
	if how.isThrifty {
		sweep = t.SweepMost
	}
	collected.freed, err = sweep(ctx, marker.Seen)
	if err != nil {
		return collected, errors.Join(append(errs, err)...)
	}
	errs = append(errs, t.evictSurplus(idle))
	t.writeHint(tallyFile, tally{Left: t.takeCensus(), Ended: time.Now(), Rest: restFactor * marking})
	return collected, errors.Join(errs...)
}

func (t *Tx) expireOrMark(ctx context.Context, before time.Time, marker *merkle.Marker) (expired []string, _ error) {
	heads, headsErr := t.Heads()
	ids, err := t.IDs()
	// A power cut must not bring back a head whose save has gone.
	if err := errors.Join(headsErr, err, hostfs.SyncDir(filepath.Join(t.dir, headsDir))); err != nil {
		return nil, err
	}
	for _, id := range ids {
		if _, err := t.Load(id); isNewer(err) {
			return nil, fmt.Errorf("nothing is collected: %w", err)
		}
	}
	needed := t.Needed(heads)
	for _, id := range ids {
		lastUsed, pinned := t.Standing(id)
		isUnwanted := !pinned && !needed[id] && (lastUsed.Before(before) || t.isLoose(id))
		if isUnwanted && t.Delete(id) == nil {
			expired = append(expired, id)
			continue
		}
		s, err := t.Load(id)
		for _, ref := range s.Trees() {
			if err == nil {
				err = marker.Mark(ctx, t.Forest, ref)
			}
		}
		if err != nil { // what it needs is not known, so nothing is safe to delete
			return expired, fmt.Errorf("snapshot %.12s must be removed before anything is collected: %w", id, err)
		}
	}
	// A power cut must not bring back a manifest whose objects have gone.
	return expired, hostfs.SyncDir(filepath.Join(t.dir, manifestsDir))
}

// checkedOut lists the trees that have a checkout or a lock.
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

// markCheckouts marks the trees that running sandboxes use, and returns the checkouts that nothing holds.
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
			err = errors.Join(err, lockErr, marker.Mark(ctx, t.Forest, ref))
		case !held[ref]:
			idle = append(idle, ref)
		}
	}
	return idle, err
}

// checkoutUsed gives the zero time for a tree that has no directory.
func (t *Tx) checkoutUsed(ref objects.Ref) time.Time {
	info, err := os.Stat(t.checkout(ref))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// checkoutSize allows half a block for each entry.
func (t *Tx) checkoutSize(ref objects.Ref) int64 {
	top, _ := t.Top(ref) // a tree that has gone counts as empty
	return top.Below.Bytes + top.Below.Entries*2048
}

// evictStale deletes the checkouts of dead trees and those not used of late, and returns the others.
func (t *Tx) evictStale(idle []objects.Ref, live map[objects.Ref]bool) (left []objects.Ref, err error) {
	for _, ref := range idle {
		if live[ref] && time.Since(t.checkoutUsed(ref)) < keepCheckouts {
			left = append(left, ref)
		} else {
			err = errors.Join(err, t.evictWithLocks(ref))
		}
	}
	return left, err
}

// evictSurplus deletes the checkouts that were used longest ago. Snapshots share their contents but
// checkouts do not, so each version of a project would otherwise cost a whole copy.
func (t *Tx) evictSurplus(idle []objects.Ref) (err error) {
	slices.SortFunc(idle, func(a, b objects.Ref) int { return t.checkoutUsed(b).Compare(t.checkoutUsed(a)) })
	_, packed := t.objects.Size()
	room := max(leastCheckoutRoom, checkoutFactor*packed)
	for i, ref := range idle {
		room -= t.checkoutSize(ref)
		if room < 0 && i >= newestCheckouts {
			err = errors.Join(err, t.evictWithLocks(ref))
		}
	}
	return err
}

// evictWithLocks needs the Tx to be alone, since nobody may be about to take a lock that it removes.
func (t *Tx) evictWithLocks(ref objects.Ref) error {
	if err := t.Evict(ref); err != nil {
		return err
	}
	path := t.checkout(ref)
	return errors.Join(ignoreAbsent(os.Remove(path+makingSuffix)), os.Remove(path+lockSuffix))
}

// removeStrays clears up after saves that were cut short.
func (t *Tx) removeStrays() error {
	errs := []error{draft.Sweep(t.dir)}
	for _, dir := range []string{manifestsDir, headsDir, checkoutsDir} {
		entries, err := os.ReadDir(filepath.Join(t.dir, dir))
		errs = append(errs, err)
		for _, entry := range entries {
			id := strings.TrimSuffix(strings.TrimSuffix(entry.Name(), keySuffix), looseSuffix)
			if _, err := os.Stat(t.file(id, manifestSuffix)); id != entry.Name() && os.IsNotExist(err) || strings.Contains(id, hostfs.DraftMark) {
				errs = append(errs, erase(filepath.Join(t.dir, dir, entry.Name())))
			} else if strings.Contains(id, trashSuffix) {
				errs = append(errs, hostfs.RemoveAll(filepath.Join(t.dir, dir, entry.Name())))
			}
		}
	}
	return errors.Join(errs...)
}
