package built

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gofrs/flock"
	"github.com/opencontainers/go-digest"

	"github.com/sandbox/sandbox/internal/store/cache"
)

// Retention says what a collection keeps beside the images that have a name.
type Retention struct {
	// InUse returns the layouts that sandboxes and snapshots stand on. It is called once nothing else uses the store.
	InUse func() (map[string]bool, error)
	// Steps that were last used before StepsSince go, and so do the oldest past StepBytes.
	StepsSince time.Time
	StepBytes  int64
}

// ErrBusy says that a collection did nothing, since a build is running.
var ErrBusy = errors.New("a build is running")

// Collect deletes what nothing needs, and returns the bytes freed. If it cannot tell what is needed, it deletes
// nothing.
func (s *Store) Collect(keep Retention) (freed int64, _ error) {
	if _, err := os.Stat(s.dir); err != nil {
		return 0, nil // nothing has been built
	}
	lock := flock.New(filepath.Join(s.dir, lockFile))
	defer lock.Close()
	if isLocked, err := lock.TryLock(); !isLocked {
		return 0, cmp.Or(err, ErrBusy)
	}
	layouts, err := s.neededLayouts(keep)
	if err != nil {
		return 0, err
	}
	needed := map[string]bool{}
	var garbage []string
	for _, layout := range s.list(layoutsDir) {
		if !layouts[layout] {
			garbage = append(garbage, layout)
		} else if err := s.markBlobs(layout, needed); err != nil {
			return 0, err
		}
	}
	garbage = append(garbage, s.expireSteps(keep, needed)...)
	// None of these has an owner while the store's lock is held.
	garbage = slices.Concat(garbage, s.list("drafts"), s.list(locksDir))
	for _, algorithm := range s.list(blobsDir) {
		for _, blob := range s.list(filepath.Join(blobsDir, filepath.Base(algorithm))) {
			if !needed[blob] {
				garbage = append(garbage, blob)
			}
		}
	}
	for _, note := range s.list(sizesDir) {
		if !needed[s.BlobPath(digest.NewDigestFromEncoded(digest.Canonical, filepath.Base(note)))] {
			garbage = append(garbage, note)
		}
	}
	for _, path := range garbage {
		freed += cache.DiskUsage(context.Background(), path)
		if err := os.RemoveAll(path); err != nil {
			return freed, err
		}
	}
	return freed, nil
}

// neededLayouts returns the layouts that have a name, or are in use.
func (s *Store) neededLayouts(keep Retention) (map[string]bool, error) {
	layouts, err := keep.InUse()
	if err != nil {
		return nil, err
	}
	names, err := s.Names()
	for _, n := range names {
		layouts[s.Layout(n.Name, n.Manifest.Digest)] = true
	}
	return layouts, err
}

// markBlobs adds the paths of a layout's blobs to needed.
func (s *Store) markBlobs(layout string, needed map[string]bool) error {
	desc, err := manifestOf(layout)
	if err != nil {
		return err
	}
	blobs, err := s.blobsOf(desc)
	if err != nil {
		return err
	}
	for _, blob := range blobs {
		needed[s.BlobPath(blob.Digest)] = true
	}
	return nil
}

// expireSteps returns the steps that are to go, and adds the layers of the others to needed.
func (s *Store) expireSteps(keep Retention, needed map[string]bool) (expired []string) {
	used := map[string]time.Time{}
	paths := s.list(stepsDir)
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			used[path] = info.ModTime()
		}
	}
	slices.SortFunc(paths, func(a, b string) int { return used[b].Compare(used[a]) })
	room := keep.StepBytes
	for _, path := range paths {
		var step Step
		if readJSON(path, &step) != nil || used[path].Before(keep.StepsSince) {
			expired = append(expired, path)
			continue
		}
		if step.Layer.Digest.Validate() != nil || needed[s.BlobPath(step.Layer.Digest)] {
			continue
		}
		if room -= step.Layer.Size; room < 0 {
			expired = append(expired, path)
		} else {
			needed[s.BlobPath(step.Layer.Digest)] = true
		}
	}
	return expired
}
