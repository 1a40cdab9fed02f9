package snapshot

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
)

// A Change is how one path differs between two snapshots.
type Change struct {
	Path string `json:"path"`
	Op   Op     `json:"op"`
}

// Op is the kind of a [Change].
type Op string

// The kinds of change. A new time on a directory is not a change, since that time follows from the entries.
const (
	Added    Op = "added"
	Removed  Op = "removed"
	Modified Op = "modified"
)

// Diff lists the paths at which the snapshot to differs from the snapshot from, sorted by path.
// Diff does not read the image. So the first change to one of the image's files is Added,
// and the undoing of that change is Removed.
func (s *Store) Diff(ctx context.Context, from, to ID) (changes []Change, err error) {
	err = s.withSnapshot(ctx, from, func(t *catalog.Tx, first catalog.Snapshot) error {
		second, err := t.Use(string(to))
		if err != nil {
			return err
		}
		if (first.Kind == Directory) != (second.Kind == Directory) {
			return fmt.Errorf("%w: a directory snapshot can be compared only with another", errors.ErrUnsupported)
		}
		before, after := treesOf(first), treesOf(second)
		places := maps.Clone(before)
		maps.Copy(places, after)
		for place := range places {
			old, err := t.TopOf(before[place])
			if err != nil {
				return err
			}
			current, err := t.TopOf(after[place])
			if err != nil {
				return err
			}
			err = t.Diff(ctx, old, current, func(name string, old, current *merkle.Node) {
				changes = append(changes, Change{path.Join(place, name), opOf(old, current)})
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
	slices.SortStableFunc(changes, func(a, b Change) int { return strings.Compare(a.Path, b.Path) })
	return slices.Compact(changes), err
}

// opOf returns the kind of change from old to current. Either may be nil, or a layer's mark for a removed file.
func opOf(old, current *merkle.Node) Op {
	switch {
	case current != nil && current.Removed, current == nil && !old.Removed:
		return Removed
	case old == nil, old.Removed:
		return Added
	}
	return Modified
}
