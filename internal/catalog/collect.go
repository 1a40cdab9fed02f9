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

	"github.com/sandbox/sandbox/internal/draft"
	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/merkle"
	"github.com/sandbox/sandbox/internal/objects"
)

// keepCheckouts is how long one stays after its last use. It can be made again.
const keepCheckouts = 7 * 24 * time.Hour

// Collect deletes the snapshots that are loose or were last used before a time, and that nothing
// spares, and then all that no snapshot or sandbox needs.
func (c *Catalog) Collect(ctx context.Context, before time.Time) (expired []string, freed int64, err error) {
	err = c.within(ctx, c.objects.BeginAlone, func(t *Tx) error {
		t.Limits = merkle.Limits{Entries: 1<<63 - 1, Bytes: 1<<63 - 1} // another process may have had higher ones
		var marker merkle.Marker
		if expired, err = t.expireOrMark(ctx, before, &marker); err != nil {
			return err
		}
		idle, err := t.markCheckouts(ctx, &marker)
		if err != nil {
			return err
		}
		if t.markWritersTrees(ctx, &marker); ctx.Err() != nil {
			return ctx.Err()
		}
		tidyErr := errors.Join(t.evictStale(idle, marker.Seen), t.removeStrays(), t.known.prune(marker.Seen))
		freed, err = t.Sweep(ctx, marker.Seen)
		return errors.Join(err, tidyErr)
	})
	return expired, freed, err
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
	for _, id := range ids {
		lastUsed, pinned := t.Standing(id)
		if !pinned && (lastUsed.Before(before) || t.isLoose(id)) && !slices.ContainsFunc(heads, func(h Head) bool { return h.Snapshot == id }) {
			if expired = append(expired, id); t.Delete(id) == nil {
				continue
			}
			expired = expired[:len(expired)-1]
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

// markCheckouts marks the trees that sandboxes are using, and returns the others.
func (t *Tx) markCheckouts(ctx context.Context, marker *merkle.Marker) (idle []objects.Ref, _ error) {
	entries, err := os.ReadDir(filepath.Join(t.dir, checkoutsDir))
	for _, entry := range entries {
		var ref objects.Ref
		if name, isLock := strings.CutSuffix(entry.Name(), lockSuffix); !isLock || ref.UnmarshalText([]byte(name)) != nil {
			continue
		}
		lock := flock.New(t.checkout(ref) + lockSuffix)
		free, lockErr := lock.TryLock()
		if lock.Close(); free {
			idle = append(idle, ref)
		} else {
			err = errors.Join(err, lockErr, marker.Mark(ctx, t.Forest, ref))
		}
	}
	return idle, err
}

func (t *Tx) evictStale(idle []objects.Ref, live map[objects.Ref]bool) (err error) {
	for _, ref := range idle {
		path := t.checkout(ref)
		if info, absent := os.Stat(path); absent == nil && live[ref] && time.Since(info.ModTime()) < keepCheckouts {
			continue
		}
		if err = errors.Join(err, t.Evict(ref)); err == nil {
			err = errors.Join(ignoreAbsent(os.Remove(path+makingSuffix)), os.Remove(path+lockSuffix))
		}
	}
	return err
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
