package workspace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// Update has a guest's copy of w, at dir among its files, take in all that differs in next, a later capture. It returns
// the workspace from which the guest's changes now count.
//
// A path that the guest has changed too, in another way, stays as the guest has it, and is among the result's
// [Workspace.Conflicts]. If it fails on the way, it returns the error together with a workspace that has what was
// taken in until then. Count from that one, or the guest's copies of the host's edits would pass for its own work.
func (w *Workspace) Update(ctx context.Context, files provider.Files, dir string, next *Workspace) (*Workspace, error) {
	if w.id == next.id {
		return next, nil
	}
	result := &Workspace{store: next.store, catalog: next.catalog, record: next.record}
	var failure error
	err := w.catalog.Do(context.WithoutCancel(ctx), func(t *catalog.Tx) error {
		old, oldErr := w.top(t)
		wanted, err := next.top(t)
		if err := errors.Join(oldErr, err); err != nil {
			return err
		}
		u := updater{guest: guestCopy{files, dir, t.Forest, map[string]bool{}}, setUp: pathSet(w.record.SetUp)}
		u.ignored = next.record.ignoredPaths()
		u.movesRepository = w.record.History != nil // or else next may lack a history that the guest has
		top, err := u.directory(ctx, ".", old, wanted)
		if err != nil {
			return err
		}
		failure = cmp.Or(u.failure, u.guest.sync(ctx))
		result.record.Conflicts = u.conflicts
		result.record.SetUp = slices.Sorted(maps.Keys(u.setUp))
		if !u.movesRepository {
			result.record.History = nil
		}
		if top.List == wanted.List && len(u.conflicts)+len(u.setUp) == 0 {
			result = next
			return nil
		}
		return result.save(t, top, string(w.id))
	})
	if err != nil {
		result = nil
	}
	if err := cmp.Or(failure, err); err != nil {
		return result, fmt.Errorf("take in %s: %w", next.record.Dir, err)
	}
	return result, nil
}

// ignoredPaths returns what was left out because git ignores it.
func (r record) ignoredPaths() map[string]bool {
	ignored := map[string]bool{}
	for _, left := range r.LeftOut {
		ignored[left.Path] = left.Reason == Ignored
	}
	return ignored
}

// top returns the workspace's tree, which lasts as long as t does.
func (w *Workspace) top(t *catalog.Tx) (merkle.Node, error) {
	found, err := t.Use(string(w.id))
	if err != nil {
		return merkle.Node{}, err
	}
	return t.Top(found.Root)
}

// An updater makes in a guest's copy the changes between two stored trees. Its methods take a path's old node and its
// wanted one, which are zero where a tree lacks the path. They return the node from which the guest's changes then
// count: the wanted one or, after a conflict or an error, the old one, so that an Apply still finds that the host has
// changed the file.
type updater struct {
	guest           guestCopy
	movesRepository bool
	// setUp has the files of record.SetUp that the checkout does not have.
	setUp map[string]bool
	// ignored has the paths that the checkout has, and that the wanted tree lacks only because git ignores them.
	ignored   map[string]bool
	conflicts []string
	// failure is the first error. Each later path stays as it is.
	failure error
}

// directory updates the entries of a directory.
func (u *updater) directory(ctx context.Context, dir string, old, wanted merkle.Node) (none merkle.Node, _ error) {
	before, beforeErr := childrenByName(u.guest.forest, old)
	after, err := childrenByName(u.guest.forest, wanted)
	if err := errors.Join(beforeErr, err); err != nil {
		return old, err
	}
	either := maps.Clone(before)
	maps.Copy(either, after)
	kept := map[string]merkle.Node{}
	for _, name := range slices.Sorted(maps.Keys(either)) {
		update := u.entry
		if dir == "." && name == gitName {
			update = u.repository
		}
		node := before[name]
		if u.failure == nil {
			node, err = update(ctx, tree.Join(dir, name), before[name], after[name])
			u.failure = cmp.Or(u.failure, err)
		}
		if node.Name != "" {
			kept[name] = node
		}
	}
	switch {
	case wanted.Mode.IsDir():
		return withChildren(u.guest.forest, wanted, kept)
	case len(kept) > 0:
		return withChildren(u.guest.forest, old, kept)
	}
	return none, nil
}

// entry updates one path, and all below it.
func (u *updater) entry(ctx context.Context, name string, old, wanted merkle.Node) (merkle.Node, error) {
	if wanted.Name != "" {
		delete(u.setUp, name)
	}
	switch {
	case isUnchanged(old, wanted), u.setUp[name], u.ignored[name]:
		return wanted, nil
	case old.Name != "" && wanted.Name != "" && old.Mode.IsDir() != wanted.Mode.IsDir():
		if left, err := u.entry(ctx, name, old, merkle.Node{}); err != nil || left.Name != "" {
			return left, err
		}
		return u.entry(ctx, name, merkle.Node{}, wanted)
	}
	has, err := u.guest.stat(ctx, name)
	if err != nil {
		return old, err
	}
	isDir := old.Mode.IsDir() || wanted.Mode.IsDir()
	switch isOtherKind := has != nil && has.Mode.IsDir() != isDir; {
	case isOtherKind && wanted.Name == "": // both sides have removed what was there
		return wanted, nil
	case isOtherKind:
		u.conflicts = append(u.conflicts, name)
		return old, nil
	case !isDir:
		return u.file(ctx, name, has, old, wanted)
	}
	if has == nil && old.Name == "" {
		if err := u.guest.makeDir(ctx, name); err != nil {
			return old, err
		}
	}
	kept, err := u.directory(ctx, name, old, wanted)
	if err == nil && kept.Name == "" {
		_ = u.guest.remove(ctx, name) // it stays if the guest has other files in it
	}
	return kept, err
}

// file updates a path that is a directory nowhere. has describes the guest's file, if there is one.
func (u *updater) file(
	ctx context.Context, name string, has *provider.FileInfo, old, wanted merkle.Node,
) (merkle.Node, error) {
	before, beforeErr := u.guest.stored(ctx, old)
	after, afterErr := u.guest.stored(ctx, wanted)
	if err := cmp.Or(beforeErr, afterErr); err != nil {
		return old, err
	}
	if before == after {
		return wanted, nil
	}
	switch current, err := u.guest.read(ctx, name, has, before, after); {
	case err != nil:
		return old, err
	case current == after:
		return wanted, nil
	case current == before:
		if err := u.guest.replace(ctx, name, has, wanted); err != nil {
			return old, err
		}
		return wanted, nil
	}
	u.conflicts = append(u.conflicts, name)
	return old, nil
}
