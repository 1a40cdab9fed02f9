package workspace

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
)

// repository moves the guest's .git to the wanted commit, so that git there shows only the guest's own work. It leaves
// alone a repository in which the guest has committed, or gone to another branch. No object is ever removed.
func (u *updater) repository(ctx context.Context, name string, old, wanted merkle.Node) (merkle.Node, error) {
	if old.List == wanted.List {
		return wanted, nil
	}
	if has, err := u.guest.stat(ctx, name); err != nil || has == nil || !has.Mode.IsDir() || !u.movesRepository {
		return old, err
	}
	if hasMoved, err := u.hasMovedHead(ctx, name, old, wanted); err != nil || hasMoved {
		return old, err
	}
	differing := map[string]merkle.Node{}
	if err := u.findDiffering(".", old, wanted, differing); err != nil {
		return old, err
	}
	// The objects come first, so that nothing names a missing one.
	for _, wantsObjects := range []bool{true, false} {
		for _, file := range slices.Sorted(maps.Keys(differing)) {
			if strings.HasPrefix(file, "objects/") != wantsObjects {
				continue
			}
			if err := u.updateGitFile(ctx, file, old, differing[file]); err != nil {
				return old, err
			}
		}
	}
	return wanted, nil
}

// updateGitFile writes one of git's files, unless the guest has changed it. Git rewrites the index all the time, so
// that is replaced in any case.
func (u *updater) updateGitFile(ctx context.Context, file string, oldRepository, wanted merkle.Node) error {
	name := gitName + "/" + file
	has, err := u.guest.stat(ctx, name)
	if err != nil {
		return err
	}
	if file == "index" || has == nil {
		return u.guest.replace(ctx, name, has, wanted)
	}
	old, _, err := u.guest.forest.Lookup(oldRepository, file)
	if err != nil {
		return err
	}
	quiet := updater{guest: u.guest} // a conflict here is none in the checkout
	_, err = quiet.file(ctx, name, has, old, wanted)
	return err
}

// findDiffering adds the files of wanted that old lacks, or has otherwise, to found.
func (u *updater) findDiffering(name string, old, wanted merkle.Node, found map[string]merkle.Node) error {
	if isUnchanged(old, wanted) {
		return nil
	}
	if !wanted.Mode.IsDir() {
		found[name] = wanted
		return nil
	}
	before, err := childrenByName(u.guest.forest, old)
	if err != nil {
		return err
	}
	after, err := u.guest.forest.Children(wanted)
	if err != nil {
		return err
	}
	for _, child := range after {
		if err := u.findDiffering(tree.Join(name, child.Name), before[child.Name], child, found); err != nil {
			return err
		}
	}
	return nil
}

// hasMovedHead reports whether the guest's HEAD, or the branch that it was given, is neither the old one nor the wanted
// one.
func (u *updater) hasMovedHead(ctx context.Context, dir string, old, wanted merkle.Node) (bool, error) {
	files := []string{"HEAD"}
	head, _, err := u.guest.forest.Lookup(old, "HEAD")
	if err != nil {
		return false, err
	}
	var text strings.Builder
	if err := u.guest.forest.Copy(ctx, &text, head); err != nil {
		return false, err
	}
	if branch, isBranch := strings.CutPrefix(strings.TrimSpace(text.String()), "ref: "); isBranch {
		files = append(files, branch)
	}
	for _, file := range files {
		var known []contents
		for _, repository := range []merkle.Node{old, wanted} {
			node, _, err := u.guest.forest.Lookup(repository, file)
			if err != nil {
				return false, err
			}
			stored, err := u.guest.stored(ctx, node)
			if err != nil {
				return false, err
			}
			known = append(known, stored)
		}
		has, err := u.guest.stat(ctx, dir+"/"+file)
		if err != nil || has == nil {
			return true, err
		}
		if current, err := u.guest.read(ctx, dir+"/"+file, has, known...); err != nil || !slices.Contains(known, current) {
			return true, err
		}
	}
	return false, nil
}
