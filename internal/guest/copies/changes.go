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

// Changes writes how a frozen guest's layer differs from what it began as. If
// there is no such layer, the error wraps [fs.ErrNotExist].
func (ls *Layers) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if n < 0 || n >= len(ls.all) {
		return fmt.Errorf("layer %d: %w", n, fs.ErrNotExist)
	}
	l := ls.all[n]
	c := comparison{stamper: stamper{ctx: ctx, skip: l.skip}, changed: map[string]bool{}, removed: map[string][]string{}}
	c.links = map[[2]uint64][]string{}
	c.faults = map[string]bool{}
	var top *os.Root
	for _, other := range ls.all {
		dir := other.open()
		if dir == nil {
			continue
		}
		defer dir.Close()
		if info, err := dir.Stat("."); other == l {
			top = dir
		} else if err == nil {
			c.others = append(c.others, info)
		}
	}
	if top == nil {
		c.noteRemoved(".", &l.stamp, nil)
		return removals{w, c.removed}.Entry(l.top)
	}
	if _, err := c.compare(top, ".", &l.stamp); err != nil {
		return err
	}
	c.joinLinks()
	walker := tree.Walker{
		Copier: tree.Copier{FindHoles: ls.FindHoles}, Partial: true,
		Skip: func(path string) bool { return !c.changed[path] && !c.isUnderFault(path) },
	}
	return walker.Walk(ctx, top, removals{w, c.removed})
}

// A comparison holds paths, and for each directory the names that it has lost.
type comparison struct {
	stamper
	// others are the tops of the other layers.
	others  []fs.FileInfo
	changed map[string]bool
	removed map[string][]string
	// links holds the paths of each file that has several.
	links map[[2]uint64][]string
	// faults holds the paths that could not be compared. The walker writes each whole, or says why it cannot.
	faults map[string]bool
}

// markChanged has a path written, and so the directories above it too.
func (c *comparison) markChanged(name string) {
	for ; name != "."; name = path.Dir(name) {
		c.changed[name] = true
	}
}

// joinLinks has a file written under all its names if it is under one. A name that only moved with its directory
// would otherwise become a file of its own.
func (c *comparison) joinLinks() {
	for _, names := range c.links {
		if slices.ContainsFunc(names, func(name string) bool { return c.changed[name] }) {
			for _, name := range names {
				c.markChanged(name)
			}
		}
	}
}

func (c *comparison) isUnderFault(name string) bool {
	for ; len(c.faults) > 0 && name != "."; name = path.Dir(name) {
		if c.faults[name] {
			return true
		}
	}
	return false
}

// compare reports whether anything in a directory differs from old, which is nil if it is new.
func (c *comparison) compare(dir *os.Root, path string, old *stamp) (differs bool, _ error) {
	var present []string
	err := c.each(dir, path, func(path string, info fs.FileInfo, inner *os.Root) error {
		present = append(present, info.Name())
		changed, err := c.compareOne(dir, path, info, inner, old.child(info.Name()))
		if id, isShared := fileops.SharedInode(info); isShared && !info.IsDir() {
			c.links[id] = append(c.links[id], path)
		}
		if err != nil && c.ctx.Err() == nil {
			c.faults[path], changed, err = true, true, nil
		}
		if changed {
			c.changed[path], differs = true, true
		}
		return err
	})
	if err != nil {
		return true, err // and the names that were not reached are not taken for removed
	}
	c.noteRemoved(path, old, present)
	return differs || c.removed[path] != nil, nil
}

func (c *comparison) compareOne(dir *os.Root, path string, info fs.FileInfo, inner *os.Root, old *stamp) (differs bool, err error) {
	if slices.ContainsFunc(c.others, func(top fs.FileInfo) bool { return os.SameFile(top, info) }) {
		return old == nil, nil // it is a mount point, which hides what is under it
	}
	if inner != nil {
		differs, err = c.compare(inner, path, old)
	}
	if err != nil || differs || old == nil || old.changed != changeTime(info) {
		return true, err
	}
	now, err := c.stampOne(dir, info, old.hasContents)
	return now.sum != old.sum, tree.At(path, err)
}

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

// removals follows each directory with the names that it has lost.
type removals struct {
	provider.TreeWriter
	names map[string][]string
}

func (r removals) Entry(e provider.Entry) error {
	err := r.TreeWriter.Entry(e)
	if e.Omitted != nil {
		return err
	}
	for _, name := range r.names[e.Path] {
		if err == nil {
			err = r.TreeWriter.Entry(provider.Entry{Path: tree.Join(e.Path, name), Removed: true})
		}
	}
	return err
}
