package catalog

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

// maxRescans bounds how often a collection lists the covers again because one was deleted while it read them.
const maxRescans = 5

var coverName = regexp.MustCompile(`^snapshots/[0-9a-f]{40}$`)

// BucketCollected is the result of [Catalog.CollectBucket].
type BucketCollected struct {
	// Deleted counts the bundles that were deleted. Withheld counts the bundles that nothing needs, but that stay
	// until [Catalog.UpgradeBucket].
	Deleted, Withheld int
	// kept counts the covers and bundles that stay, which measures the work of the next collection.
	kept int
}

// CollectBucket deletes the bundles that no snapshot in a bucket needs. Any number of machines may
// push, pull and collect meanwhile, and any of them may die: announce.go explains why that is safe.
func (c *Catalog) CollectBucket(ctx context.Context, remote Remote) (collected BucketCollected, _ error) {
	b := bucket{remote, c}
	version, err := b.checkFormat(ctx)
	if version == 0 || err != nil {
		return collected, err
	}
	if err := b.expireAnnouncements(ctx); err != nil {
		return collected, err
	}
	earlier, err := b.condemnations(ctx)
	if err != nil {
		return collected, err
	}
	files, err := b.bundleFiles(ctx)
	if err != nil {
		return collected, err
	}
	needs, err := b.readNeeds(ctx, nil)
	if err != nil {
		return collected, err
	}

	var garbage []string
	for _, bundle := range slices.Sorted(maps.Keys(files)) {
		switch {
		case needs.has(bundle):
		case isCollectable(bundle) || version >= upgradedBucketVersion:
			garbage = append(garbage, bundle)
		default:
			collected.Withheld++
		}
	}
	deleted, err := b.deleteUnneeded(ctx, garbage, files, needs.covers)
	for _, bundle := range deleted {
		delete(files, bundle)
	}
	collected.Deleted = len(deleted)
	collected.kept = len(needs.covers) + len(files)
	if err != nil {
		return collected, err
	}
	// The writer of an earlier condemnation may only have stalled, so the condemnation stays until its bundles are gone.
	for name, bundles := range earlier {
		if !slices.ContainsFunc(bundles, func(bundle string) bool { return files[bundle] != nil }) {
			err = errors.Join(err, b.delete(ctx, name))
		}
	}
	return collected, err
}

// UpgradeBucket lets collections delete the bundles of the first release too, by raising the bucket's
// format so that the first release refuses it.
func (c *Catalog) UpgradeBucket(ctx context.Context, remote Remote) error {
	b := bucket{remote, c}
	version, err := b.checkFormat(ctx)
	if version == 0 || version >= upgradedBucketVersion || err != nil {
		return err
	}
	return b.write(ctx, remoteFormat, bucketFormat.with(upgradedBucketVersion))
}

// expireAnnouncements deletes the announcements of the pushes that have written none for announcementLife.
func (b bucket) expireAnnouncements(ctx context.Context) error {
	names, err := b.listMatching(ctx, remotePushes, announcementName)
	if err != nil {
		return err
	}
	isAlive := map[string]bool{}
	for _, name := range names {
		if id, written := parseAnnouncement(name); time.Since(written).Abs() < announcementLife {
			isAlive[id] = true
		}
	}
	for _, name := range names {
		if id, _ := parseAnnouncement(name); isAlive[id] {
			continue
		}
		if err := b.delete(ctx, name); err != nil {
			return err
		}
	}
	return nil
}

// bundleFiles returns the names of each bundle's files in the bucket: the bundle itself, its list, and
// the temporary files that a driver has left of either.
func (b bucket) bundleFiles(ctx context.Context) (map[string][]string, error) {
	files := map[string][]string{}
	for _, dir := range []string{remoteBundles, remoteContents, remoteLists} {
		names, err := b.listAll(ctx, dir)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			bundle, _, _ := strings.Cut(strings.TrimPrefix(name, dir), ".")
			if bundleName.MatchString(bundle) {
				files[bundle] = append(files[bundle], name)
			}
		}
	}
	return files, nil
}

// deleteUnneeded condemns the bundles in garbage, reads again what is needed, and deletes the bundles that are still
// not needed.
func (b bucket) deleteUnneeded(
	ctx context.Context, garbage []string, files map[string][]string, knownCovers map[string]bool,
) (deleted []string, _ error) {
	if len(garbage) == 0 {
		return nil, nil
	}
	name := remoteCondemned + randomName()
	if err := b.putNotice(ctx, name, garbage); err != nil {
		b.withdrawCondemnation(ctx, name) // the write may have arrived all the same
		return nil, err
	}
	needs, err := b.readNeeds(ctx, knownCovers)
	if err != nil {
		b.withdrawCondemnation(ctx, name) // nothing has been deleted
		return nil, err
	}

	var mu sync.Mutex // guards deleted
	err = inParallel(slices.DeleteFunc(garbage, needs.has), func(bundle string) error {
		for _, file := range files[bundle] {
			if err := b.delete(ctx, file); err != nil {
				return fmt.Errorf("delete %s: %w", file, err)
			}
		}
		mu.Lock()
		defer mu.Unlock()
		deleted = append(deleted, bundle)
		return nil
	})
	// A deletion that seemed to fail may yet happen, unless it was refused. In that case the condemnation must stay.
	if err == nil || errors.Is(err, fs.ErrPermission) && len(deleted) == 0 {
		b.withdrawCondemnation(ctx, name)
	}
	return deleted, err
}

// withdrawCondemnation deletes the condemnation name, even if ctx has ended. It ignores a failure, since a later
// collection deletes the condemnation once its bundles are gone.
func (b bucket) withdrawCondemnation(ctx context.Context, name string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
	defer cancel()
	_ = b.delete(ctx, name)
}

// bucketNeeds is the set of bundles that a bucket's announcements and covers protect.
type bucketNeeds struct {
	// mu guards bundles and covers while downloads run in parallel.
	mu      sync.Mutex
	bundles map[string]bool
	// pushes has the ids of the pushes in progress, and covers has the names of the covers that were read.
	pushes, covers map[string]bool
}

// has reports whether a notice or a cover names bundle, or a push in progress has sent it.
func (n *bucketNeeds) has(bundle string) bool {
	return n.bundles[bundle] || isCollectable(bundle) && n.pushes[pushOf(bundle)]
}

// add marks bundles as needed. It is safe for concurrent use.
func (n *bucketNeeds) add(bundles []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, bundle := range bundles {
		n.bundles[bundle] = true
	}
}

// readNeeds finds the bundles that must stay. It reads the announcements before the covers, since a push writes its
// cover before it withdraws its announcement. It reads knownCovers too, whether or not the listing shows them.
func (b bucket) readNeeds(ctx context.Context, knownCovers map[string]bool) (*bucketNeeds, error) {
	needs := &bucketNeeds{bundles: map[string]bool{}, pushes: map[string]bool{}, covers: map[string]bool{}}
	for range maxRescans {
		if err := b.readAnnouncements(ctx, needs); err != nil {
			return nil, fmt.Errorf("nothing is collected: %w", err)
		}
		names, err := b.listMatching(ctx, remoteCovers, coverName)
		if err != nil {
			return nil, fmt.Errorf("nothing is collected: %w", err)
		}
		names = slices.AppendSeq(names, maps.Keys(knownCovers))
		knownCovers = nil
		isWhole, err := b.readCovers(ctx, slices.Compact(slices.Sorted(slices.Values(names))), needs)
		if err != nil {
			return nil, err
		}
		// A cover that was deleted may have a successor, which the listing missed. Missing it is safe, but
		// the bundles that the two share would be condemned, and a push might send them all again.
		if isWhole {
			break
		}
	}
	return needs, nil
}

// readAnnouncements adds the pushes in progress to needs, with the bundles that they may reuse.
func (b bucket) readAnnouncements(ctx context.Context, needs *bucketNeeds) error {
	names, err := b.listMatching(ctx, remotePushes, announcementName)
	if err != nil {
		return err
	}
	for _, name := range names {
		id, _ := parseAnnouncement(name)
		needs.pushes[id] = true
	}
	return inParallel(names, func(name string) error {
		bundles, err := b.getNotice(ctx, name)
		needs.add(bundles)
		return ignoreAbsent(err)
	})
}

// readCovers adds to needs the covers among names that it lacks, and reports whether all of them still existed.
func (b bucket) readCovers(ctx context.Context, names []string, needs *bucketNeeds) (isWhole bool, _ error) {
	isWhole = true
	names = slices.DeleteFunc(names, func(name string) bool { return needs.covers[name] })
	err := inParallel(names, func(name string) error {
		id := strings.TrimPrefix(name, remoteCovers)
		bundles, err := b.bundlesOf(ctx, id)
		if ignoreAbsent(err) != nil {
			return fmt.Errorf("nothing is collected, since snapshot %s in the remote store cannot be read: %w",
				id, err)
		}
		needs.add(bundles)
		needs.mu.Lock()
		defer needs.mu.Unlock()
		if err != nil {
			isWhole = false
		} else {
			needs.covers[name] = true
		}
		return nil
	})
	return isWhole, err
}

// bundlesOf returns the bundles that the cover of snapshot id names.
func (b bucket) bundlesOf(ctx context.Context, id string) ([]string, error) {
	cover, err := b.download(ctx, remoteCovers+id)
	if err != nil {
		return nil, err
	}
	_, _, bundles, err := parseRemoteCover(id, bufio.NewReader(bytes.NewReader(cover)))
	return bundles, err
}
