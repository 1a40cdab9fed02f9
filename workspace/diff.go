package workspace

import (
	"context"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
)

const (
	maxChanges   = 100_000
	maxPathBytes = 16 << 20
	// maxFileSize and maxChangedSize count holes, which take as long to write as data.
	maxFileSize    = 1 << 30
	maxChangedSize = 4 << 30
)

// maxSelfIgnoreFile bounds a new .gitignore that is read to see whether ignoresAll matches it.
const maxSelfIgnoreFile = 4 << 10

var ignoresAll = regexp.MustCompile(`(?m)^\x{FEFF}?(/?\*\*?|\*\*/\*) *\r?$`)

// A differ finds the files that may have changed, and reads none of them.
type differ struct {
	*Changes
	forest merkle.Forest
	// names, pathBytes and size are running totals, which are checked against the limits.
	names, pathBytes int
	size             int64
}

// directory compares the entries of two nodes; a node that is not a directory has none. in holds the ignore
// rules from above dir, and runs says that everything in dir needs approval.
func (d *differ) directory(ctx context.Context, dir string, old, current merkle.Node, in ignores, runs bool) error {
	if old.List == current.List {
		return nil
	}
	before, err := d.forest.Children(old)
	if err != nil {
		return err
	}
	after, err := d.forest.Children(current)
	if err != nil {
		return err
	}
	d.names += len(after)
	if d.names > maxNames {
		return fmt.Errorf("%w: the changed directories may have %d entries", ErrLimit, maxNames)
	}
	for _, entry := range after {
		d.pathBytes += len(dir) + len(entry.Name)
	}
	if d.pathBytes > maxPathBytes {
		return fmt.Errorf("%w: the paths in the changed directories may have %d MiB", ErrLimit, maxPathBytes>>20)
	}
	in = in.with(dir, d.workspace.record.Ignores[dir])
	runs = runs || looksLikeRepository(slices.Concat(before, after))
	// Both lists are sorted by name, so they are merged.
	for len(before)+len(after) > 0 {
		var a, b merkle.Node
		switch {
		case len(after) == 0 || len(before) > 0 && before[0].Name < after[0].Name:
			a, before = before[0], before[1:]
		case len(before) == 0 || after[0].Name < before[0].Name:
			b, after = after[0], after[1:]
		default:
			a, before = before[0], before[1:]
			b, after = after[0], after[1:]
		}
		name := tree.Join(dir, max(a.Name, b.Name))
		if name == gitName {
			continue
		}
		if err := d.entry(ctx, name, a, b, in, runs); err != nil {
			return err
		}
	}
	return nil
}

// entry compares the two nodes at one path, and everything below them. A side that lacks the path has the zero Node.
func (d *differ) entry(ctx context.Context, name string, old, current merkle.Node, in ignores, runs bool) error {
	if err := ctx.Err(); err != nil || isUnchanged(old, current) {
		return err
	}
	isDir := current.Mode.IsDir()
	if current.Mode.Type() == fs.ModeSocket { // not every engine keeps sockets, so none counts as a change
		current = merkle.Node{}
	}
	if old.Name == "" && isDir && !in.all {
		if err := d.noteIfSelfIgnoring(ctx, name, current); err != nil {
			return err
		}
	}
	in.all = d.ignores(in, name, isDir)
	var fixedRefusal error
	if current.Name != "" && (old.Name == "" || old.Mode.IsDir() != isDir) {
		if in.all || isDir && current.List.IsZero() {
			current = merkle.Node{}
		} else {
			fixedRefusal = d.rules.refusal(name, isDir)
		}
	}
	ch := &change{fixedRefusal: fixedRefusal, File: File{NeedsApproval: runs}}
	if old.Name != "" && !old.Mode.IsDir() {
		ch.old = side{path: name, node: old}
	}
	if current.Name != "" && (!isDir || fixedRefusal != nil) {
		ch.current = side{path: name, node: current}
		current = merkle.Node{} // nothing below a refused directory is listed
	}
	if old.Mode.IsDir() && !current.Mode.IsDir() {
		d.goneDirs[name] = true
	} else if ch.old.exists() && current.Mode.IsDir() {
		d.newDirs[name] = true
	}
	if err := d.add(ch); err != nil {
		return err
	}
	return d.directory(ctx, name, old, current, in, runs)
}

// ignores reports whether name would be no change if it were new. in holds the rules of its directory.
func (c *Changes) ignores(in ignores, name string, isDir bool) bool {
	return (c.unwanted[name] || in.match(name, isDir)) && !c.rules.keep.Covers(name, isDir)
}

// noteIfSelfIgnoring adds a new directory to d.unwanted if its .gitignore ignores all of it, that file included.
// Virtual environments and many tools' caches do that.
func (d *differ) noteIfSelfIgnoring(ctx context.Context, name string, dir merkle.Node) error {
	file, found, err := d.forest.Lookup(dir, ignoreFile)
	if err != nil || !found || !file.Mode.IsRegular() || file.Size() > maxSelfIgnoreFile {
		return err
	}
	var text strings.Builder
	if err := d.forest.Copy(ctx, &text, file); err != nil {
		return err
	}
	if ignoresAll.MatchString(text.String()) && !strings.Contains("\n"+text.String(), "\n!") {
		d.unwanted[name] = true
	}
	return nil
}

// isUnchanged reports whether two nodes are known to be equal without reading their contents.
func isUnchanged(old, current merkle.Node) bool {
	if old.Mode.IsDir() || current.Mode.IsDir() {
		return old.Mode.IsDir() == current.Mode.IsDir() && old.List == current.List
	}
	return old.Name == current.Name && isFileOrLink(current.Mode) && plainMode(old.Mode) == plainMode(current.Mode) &&
		old.Target == current.Target && slices.Equal(old.Extents, current.Extents)
}

// add lists ch, unless neither side is a file, and enforces the limits on the number and size of changes.
func (d *differ) add(ch *change) error {
	if !ch.old.exists() && !ch.current.exists() {
		return nil
	}
	if ch.fixedRefusal == nil {
		ch.fixedRefusal = ch.refusalByKind()
	}
	d.list = append(d.list, ch)
	if len(d.list) > maxChanges {
		return errTooManyChanges
	}
	if ch.isReadable() {
		d.size += ch.old.node.Size() + ch.current.node.Size()
	}
	if d.size > maxChangedSize {
		return fmt.Errorf("%w: the changed files may have %d MiB, old and new together", ErrLimit, maxChangedSize>>20)
	}
	return nil
}

// refusalByKind refuses the new side of ch for its type or size, or returns nil.
func (ch *change) refusalByKind() error {
	switch {
	case !isFileOrLink(ch.current.node.Mode):
		return errSpecial
	case !ch.isReadable():
		return errLargeFile
	case ch.current.isLink() && path.Base(foldPath(ch.current.path)) == ".gitmodules":
		return errLinkedRules
	}
	return nil
}

// isReadable reports whether both sides are files or links within maxFileSize.
func (ch *change) isReadable() bool {
	return isFileOrLink(ch.current.node.Mode) && max(ch.old.node.Size(), ch.current.node.Size()) <= maxFileSize
}
