//go:build linux

package copies

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/sandbox/sandbox/internal/tree"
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
	walker := tree.Walker{Copier: tree.Copier{FindHoles: ls.FindHoles}, Skip: func(path string) bool { return !c.changed[path] }}
	return walker.Walk(ctx, top, removals{w, c.removed})
}

// A comparison holds paths, and for each directory the names that it has lost.
type comparison struct {
	stamper
	// others are the tops of the other layers.
	others  []fs.FileInfo
	changed map[string]bool
	removed map[string][]string
}

// compare reports whether anything in a directory differs from old, which is nil if it is new.
func (c *comparison) compare(dir *os.Root, path string, old *stamp) (differs bool, _ error) {
	var present []string
	err := c.each(dir, path, func(path string, info fs.FileInfo, inner *os.Root) error {
		present = append(present, info.Name())
		changed, err := c.compareOne(dir, path, info, inner, old.child(info.Name()))
		if changed {
			c.changed[path], differs = true, true
		}
		return err
	})
	c.noteRemoved(path, old, present)
	return differs || c.removed[path] != nil, err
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
	for _, name := range r.names[e.Path] {
		if err == nil {
			err = r.TreeWriter.Entry(provider.Entry{Path: tree.Join(e.Path, name), Removed: true})
		}
	}
	return err
}
