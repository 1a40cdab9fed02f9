package catalog

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
)

// savePrefix starts the name of a mark in a shared name's directory, which the id of a save ends. The mark
// is written before the save's cover and deleted after it. So the name's next holder finds each cover
// that is superseded, whoever died when. The dot has the first release pass over the mark.
const savePrefix = "save."

func (l *lease) markSave(ctx context.Context, id string) error {
	return l.bucket.upload(ctx, l.dir+savePrefix+id, nil)
}

// markedSaves lists the name's saves that may have covers.
func (l *lease) markedSaves(ctx context.Context) (ids []string, _ error) {
	names, err := l.bucket.list(ctx, l.dir+savePrefix)
	for _, name := range names {
		if id := strings.TrimPrefix(name, l.dir+savePrefix); IsID(id) {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// dropSaves deletes the covers of saves that are no longer the name's, with the keys to their memory,
// unless they are pinned here. After a failure the mark stays, for the name's next save.
func (t *Tx) dropSaves(ctx context.Context, l *lease, ids []string) {
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		if _, pinned := t.Standing(id); !pinned && l.bucket.deleteCover(ctx, id) != nil {
			continue
		}
		_ = l.bucket.delete(ctx, l.dir+savePrefix+id)
	}
}

func (b bucket) deleteCover(ctx context.Context, id string) error {
	if err := b.delete(ctx, remoteCovers+id); err != nil {
		return fmt.Errorf("delete %s: %w", remoteCovers+id, err)
	}
	b.catalog.countBucketWrite()
	return nil
}

// RemoveFromBucket deletes a snapshot's cover, unless it is a shared name's save. Its bundles wait for a collection.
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
		return fmt.Errorf("%w in the remote store", NotFound(id))
	}
	if err := b.checkUnnamed(ctx, id); err != nil {
		return err
	}
	return b.deleteCover(ctx, id)
}

// checkUnnamed fails with ErrInUse if a shared name has the snapshot, or is about to.
func (b bucket) checkUnnamed(ctx context.Context, id string) error {
	inUse := func(name string) error {
		return fmt.Errorf("snapshot %.12s is %w as a save of %s; remove that", id, ErrInUse, path.Dir(name))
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
	// The first release leaves no marks.
	return sideBySide(heads, func(name string) error {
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
