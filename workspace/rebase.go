package workspace

import (
	"context"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/provider"
)

// This file makes workspaces that have some of a guest's changes, so that later changes count from there.

// AsSetUp returns the workspace in which these changes are the set-up for a task, and no part of its work. An
// [Workspace.Update] from that overwrites the files that the checkout has. The other new files stay, and are never
// changes.
func (c *Changes) AsSetUp(ctx context.Context) (*Workspace, error) {
	r := c.workspace.record
	r.Conflicts = nil
	r.SetUp = slices.Clone(r.SetUp)
	for _, ch := range c.list {
		if ch.current.exists() && ch.current.path != ch.old.path {
			r.SetUp = append(r.SetUp, ch.current.path)
		}
	}
	readable := slices.DeleteFunc(slices.Clone(c.list), func(ch *change) bool { return !ch.isReadable() })
	return c.rebased(ctx, readable, r)
}

// rebased returns a workspace with the record r, whose files are those of c's with some of the changes made.
func (c *Changes) rebased(ctx context.Context, changes []*change, r record) (*Workspace, error) {
	next := &Workspace{store: c.workspace.store, catalog: c.workspace.catalog, record: r}
	err := c.withSnapshots(ctx, func(t *catalog.Tx, _, _ catalog.Snapshot) error {
		top, err := editor{forest: t.Forest}.edited(c.base, editsOf(changes))
		if err != nil {
			return err
		}
		var links []string
		err = t.Entries(ctx, top, func(e provider.Entry) error {
			if e.Target != "" {
				links = append(links, e.Path)
			}
			return nil
		})
		if err != nil {
			return err
		}
		next.record.AutorunPaths = r.autorunPathsWith(links)
		return next.save(t, top, "")
	})
	return next, err
}

// autorunPathsWith returns r.AutorunPaths, and the paths that run by themselves because of the checkout's links. A link
// that has just been applied can add to those.
func (r record) autorunPathsWith(links []string) []string {
	var onHost []string
	for _, name := range r.AutorunPaths {
		onHost = append(onHost, filepath.Join(r.Dir, name))
	}
	all := slices.Concat(r.AutorunPaths, findAutorunPaths(r, onHost, links))
	slices.Sort(all)
	return slices.Compact(all)
}

// editsOf returns changes in the form that [editor.edited] takes.
func editsOf(changes []*change) map[string]merkle.Node {
	edits := map[string]merkle.Node{}
	for _, ch := range changes {
		if ch.old.exists() {
			edits[ch.old.path] = merkle.Node{}
		}
	}
	for _, ch := range changes {
		if ch.current.exists() {
			edits[ch.current.path] = ch.current.node
		}
	}
	return edits
}

// An editor changes the files of stored trees.
type editor struct {
	forest merkle.Forest
	// prunes removes each directory that the edits leave empty, as git does.
	prunes bool
}

// edited returns dir with the files in edits, by their relative paths. A zero node removes a file.
func (e editor) edited(dir merkle.Node, edits map[string]merkle.Node) (merkle.Node, error) {
	children, err := childrenByName(e.forest, dir)
	if err != nil {
		return dir, err
	}
	deeper := map[string]map[string]merkle.Node{}
	for name, node := range edits {
		first, rest, isDeeper := strings.Cut(name, "/")
		switch {
		case isDeeper && deeper[first] == nil:
			deeper[first] = map[string]merkle.Node{rest: node}
		case isDeeper:
			deeper[first][rest] = node
		case node.Name == "":
			delete(children, name)
		default:
			node.Inode = 0 // the other names of a hard link may not be among the edits
			children[name] = node
		}
	}
	for name, inside := range deeper {
		child, exists := children[name]
		if !exists {
			child = merkle.Node{Name: name, Mode: fs.ModeDir | 0o755, UID: dir.UID, GID: dir.GID, Seconds: dir.Seconds}
		}
		if !child.Mode.IsDir() { // a file has taken the directory's place
			continue
		}
		if children[name], err = e.edited(child, inside); err != nil {
			return dir, err
		}
		if e.prunes && children[name].List.IsZero() {
			delete(children, name)
		}
	}
	return withChildren(e.forest, dir, children)
}

func childrenByName(forest merkle.Forest, dir merkle.Node) (map[string]merkle.Node, error) {
	list, err := forest.Children(dir)
	children := make(map[string]merkle.Node, len(list))
	for _, child := range list {
		children[child.Name] = child
	}
	return children, err
}

func withChildren(forest merkle.Forest, dir merkle.Node, children map[string]merkle.Node) (merkle.Node, error) {
	byName := func(a, b merkle.Node) int { return strings.Compare(a.Name, b.Name) }
	return forest.WithChildren(dir, slices.SortedFunc(maps.Values(children), byName))
}
