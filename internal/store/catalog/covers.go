package catalog

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
)

// savePrefix, followed by the id of a save, names a mark in a shared name's directory. The mark is written before
// the save's cover, and deleted after the cover. So the name's next holder can find every superseded cover, whenever
// an earlier holder died. The dot makes the first release ignore the mark.
const savePrefix = "save."

// markSave writes the mark of the save id.
func (l *lease) markSave(ctx context.Context, id string) error {
	return l.bucket.upload(ctx, l.dir+savePrefix+id, nil)
}

// markedSaves lists the name's saves that have a mark, and so may have a cover.
func (l *lease) markedSaves(ctx context.Context) (ids []string, _ error) {
	names, err := l.bucket.list(ctx, l.dir+savePrefix)
	for _, name := range names {
		if id := strings.TrimPrefix(name, l.dir+savePrefix); IsID(id) {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// dropSaves deletes the marks and covers of superseded saves, and so the bucket's copy of the keys to their memory.
// A save that is pinned in this store keeps its cover. After a failure the mark stays, so the next save tries again.
func (t *Tx) dropSaves(ctx context.Context, l *lease, ids []string) {
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		if _, pinned := t.LastUseAndPin(id); !pinned && l.bucket.deleteCover(ctx, id) != nil {
			continue
		}
		_ = l.bucket.delete(ctx, l.dir+savePrefix+id)
	}
}

// deleteCover deletes the cover of the snapshot id.
func (b bucket) deleteCover(ctx context.Context, id string) error {
	if err := b.delete(ctx, remoteCovers+id); err != nil {
		return fmt.Errorf("delete %s: %w", remoteCovers+id, err)
	}
	b.catalog.countBucketWrite()
	return nil
}

// RemoveFromBucket deletes a snapshot's cover, unless the snapshot is a shared name's save. The snapshot's bundles
// stay until a collection.
func (c *Catalog) RemoveFromBucket(ctx context.Context, id string, remote Remote) error {
	if !IsID(id) {
		return fmt.Errorf("%w; a remote store needs the whole id", NotFound(id))
	}
	b := bucket{remote, c}
	if _, err := b.checkFormat(ctx); err != nil {
		return err
	}
	covers, err := b.list(ctx, remoteCovers+id)
	if err != nil {
		return err
	}
	if !slices.Contains(covers, remoteCovers+id) {
		return notFoundInBucket(id)
	}
	if err := b.checkUnnamed(ctx, id); err != nil {
		return err
	}
	return b.deleteCover(ctx, id)
}

// notFoundInBucket is the error for an id that has no cover in the bucket.
func notFoundInBucket(id string) error {
	return fmt.Errorf("%w in the remote store: snapshot %.64q", ErrNotFound, id)
}

// checkUnnamed fails with ErrInUse if the snapshot id is a shared name's save, or is about to become one.
func (b bucket) checkUnnamed(ctx context.Context, id string) error {
	inUse := func(name string) error {
		return fmt.Errorf("%w: snapshot %.12s is a save of %s; remove that", ErrInUse, id, path.Dir(name))
	}
	names, err := b.listAll(ctx, remoteNames)
	if err != nil {
		return err
	}
	var heads []string
	for _, name := range names {
		if path.Base(name) == savePrefix+id {
			return inUse(name)
		}
		if e, ok := parseEntry(path.Base(name)); ok && e.kind == "head" {
			heads = append(heads, name)
		}
	}
	// The first release writes no marks, so the heads must be read too.
	return inParallel(heads, func(name string) error {
		e, _ := parseEntry(path.Base(name))
		l := lease{bucket: b, dir: path.Dir(name) + "/"}
		head, err := l.lastHead(ctx, []entry{e})
		if errors.Is(err, ErrWrongKey) {
			return fmt.Errorf("cannot tell whether %s has snapshot %.12s: %w", path.Dir(name), id, err)
		}
		if err != nil {
			return ignoreAbsent(err)
		}
		if head != nil && head.Snapshot == id {
			return inUse(name)
		}
		return nil
	})
}
