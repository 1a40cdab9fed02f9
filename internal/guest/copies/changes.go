//go:build linux

package copies

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// Changes writes how layer n of a frozen guest differs from its stamps. If there is no such layer, the error wraps
// [fs.ErrNotExist].
func (ls *Layers) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if n < 0 || n >= len(ls.all) {
		return fmt.Errorf("%w: layer %d", fs.ErrNotExist, n)
	}
	l := ls.all[n]
	c := comparison{
		stamper:    stamper{ctx: ctx, skip: l.skip},
		changed:    map[string]bool{},
		removed:    map[string][]string{},
		links:      map[[2]uint64][]string{},
		unreadable: map[string]bool{},
	}
	var top *os.Root
	for _, each := range ls.all {
		dir := each.open()
		if dir == nil {
			continue
		}
		defer dir.Close()
		if each == l {
			top = dir
		} else if info, err := dir.Stat("."); err == nil {
			c.otherLayers = append(c.otherLayers, info)
		}
	}
	out := removalWriter{w, c.removed}
	if top == nil { // the workload has removed the whole layer
		c.noteRemoved(".", &l.stamp, nil)
		return out.Entry(l.top)
	}
	if _, err := c.compareDir(top, ".", &l.stamp); err != nil {
		return err
	}
	c.markLinksOfChanged()
	walker := tree.Walker{
		Copier:  tree.Copier{FindHoles: ls.FindHoles},
		Partial: true,
		Skip:    func(path string) bool { return !c.changed[path] && !c.isWithinUnreadable(path) },
	}
	return walker.Walk(ctx, top, out)
}

// A comparison collects the differences between one layer and its stamps.
type comparison struct {
	stamper
	// otherLayers are the top directories of the other layers.
	otherLayers []fs.FileInfo
	// changed holds the paths to write.
	changed map[string]bool
	// removed maps a directory's path to the names that the directory has lost.
	removed map[string][]string
	// links maps each inode that has several names to its paths.
	links map[[2]uint64][]string
	// unreadable holds the paths that could not be compared. The walker writes each in full, or says why it cannot.
	unreadable map[string]bool
}

// markChanged marks a path to be written, and with it the directories above.
func (c *comparison) markChanged(name string) {
	for ; name != "."; name = path.Dir(name) {
		c.changed[name] = true
	}
}

// markLinksOfChanged marks all names of a file if any of them is marked. A name that only moved with its directory
// would otherwise become a separate file.
func (c *comparison) markLinksOfChanged() {
	for _, names := range c.links {
		if slices.ContainsFunc(names, func(name string) bool { return c.changed[name] }) {
			for _, name := range names {
				c.markChanged(name)
			}
		}
	}
}

// isWithinUnreadable reports whether a path, or a directory above it, could not be compared.
func (c *comparison) isWithinUnreadable(name string) bool {
	for ; len(c.unreadable) > 0 && name != "."; name = path.Dir(name) {
		if c.unreadable[name] {
			return true
		}
	}
	return false
}

// compareDir records the differences below dir, and reports whether there are any. old is nil for a new directory.
func (c *comparison) compareDir(dir *os.Root, path string, old *stamp) (differs bool, _ error) {
	var present []string
	err := c.forEachEntry(dir, path, func(path string, info fs.FileInfo, inner *os.Root) error {
		present = append(present, info.Name())
		changed, err := c.compareEntry(dir, path, info, inner, old.child(info.Name()))
		if id, isShared := fileops.SharedInode(info); isShared && !info.IsDir() {
			c.links[id] = append(c.links[id], path)
		}
		if err != nil {
			if c.ctx.Err() != nil {
				return c.ctx.Err()
			}
			c.unreadable[path] = true
			changed = true
		}
		if changed {
			c.changed[path] = true
			differs = true
		}
		return nil
	})
	if err != nil {
		return true, err // the names that were not reached must not be taken for removed
	}
	c.noteRemoved(path, old, present)
	return differs || c.removed[path] != nil, nil
}

// compareEntry reports whether an entry of dir, or anything below it, differs from old, which is nil for a new entry.
func (c *comparison) compareEntry(
	dir *os.Root, path string, info fs.FileInfo, inner *os.Root, old *stamp,
) (differs bool, _ error) {
	if slices.ContainsFunc(c.otherLayers, func(top fs.FileInfo) bool { return os.SameFile(top, info) }) {
		return old == nil, nil // another layer stands for a mount, so only a new mount point is a change
	}
	if inner != nil {
		if differs, err := c.compareDir(inner, path, old); err != nil || differs {
			return true, err
		}
	}
	if old == nil || old.changeTime != changeTime(info) {
		return true, nil
	}
	now, err := c.stampOne(dir, info, old.hasContents)
	return now.sum != old.sum, tree.At(path, err)
}

// noteRemoved records the children of old that are not in present, which is sorted.
func (c *comparison) noteRemoved(path string, old *stamp, present []string) {
	if old == nil {
		return
	}
	for _, child := range old.children {
		if _, found := slices.BinarySearch(present, child.name); !found {
			c.removed[path] = append(c.removed[path], child.name)
		}
	}
}

// A removalWriter follows each directory's entry with an entry for each name that the directory has lost.
type removalWriter struct {
	provider.TreeWriter
	removed map[string][]string
}

func (w removalWriter) Entry(e provider.Entry) error {
	if err := w.TreeWriter.Entry(e); err != nil {
		return err
	}
	if e.Omitted != nil {
		return nil //nolint:nilerr // the entry has reported it, and the walk goes on
	}
	for _, name := range w.removed[e.Path] {
		if err := w.TreeWriter.Entry(provider.Entry{Path: tree.Join(e.Path, name), Removed: true}); err != nil {
			return err
		}
	}
	return nil
}
