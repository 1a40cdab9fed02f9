package workspace

import (
	"context"
	"fmt"
	"io/fs"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/git/alias"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
)

const (
	maxChanges   = 100_000
	maxPathBytes = 16 << 20
	// Sizes count holes, which take as long to write as data.
	maxFileSize    = 1 << 30
	maxChangedSize = 4 << 30
)

// A differ finds the files that may have changed, and reads none of them.
type differ struct {
	*Changes
	forest           merkle.Forest
	names, pathBytes int
	size             int64
}

// directory compares the entries of two nodes. What is not a directory has none.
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
	if d.names += len(after); d.names > maxNames {
		return fmt.Errorf("%w: the changed directories may have %d entries", ErrLimit, maxNames)
	}
	for _, entry := range after {
		d.pathBytes += len(dir) + len(entry.Name)
	}
	if d.pathBytes > maxPathBytes {
		return fmt.Errorf("%w: the paths in the changed directories may have %d MiB", ErrLimit, maxPathBytes>>20)
	}
	in, runs = in.with(dir, d.workspace.record.Ignores[dir]), runs || looksLikeRepository(slices.Concat(before, after))
	for len(before)+len(after) > 0 && err == nil {
		var a, b merkle.Node
		switch {
		case len(after) == 0 || len(before) > 0 && before[0].Name < after[0].Name:
			a, before = before[0], before[1:]
		case len(before) == 0 || after[0].Name < before[0].Name:
			b, after = after[0], after[1:]
		default:
			a, b, before, after = before[0], after[0], before[1:], after[1:]
		}
		if name := tree.Join(dir, max(a.Name, b.Name)); name != gitName {
			err = d.entry(ctx, name, a, b, in, runs)
		}
	}
	return err
}

// entry takes the zero Node for a side that lacks the name.
func (d *differ) entry(ctx context.Context, name string, old, current merkle.Node, in ignores, runs bool) error {
	if err := ctx.Err(); err != nil || isUnchanged(old, current) {
		return err
	}
	isDir := current.Mode.IsDir()
	if current.Mode.Type() == fs.ModeSocket { // which not every engine keeps
		current = merkle.Node{}
	}
	in.all = in.match(name, isDir) && !d.rules.keep.Covers(name, isDir)
	var barred error
	if current.Name != "" && (old.Name == "" || old.Mode.IsDir() != isDir) {
		if in.all || isDir && current.List.IsZero() {
			current = merkle.Node{}
		} else {
			barred = d.rules.refusal(name, isDir)
		}
	}
	ch := &change{barred: barred, File: File{NeedsApproval: runs}}
	if old.Name != "" && !old.Mode.IsDir() {
		ch.old = side{path: name, node: old}
	}
	if current.Name != "" && (!isDir || barred != nil) {
		ch.current, current = side{path: name, node: current}, merkle.Node{}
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

func isUnchanged(old, current merkle.Node) bool {
	if old.Mode.IsDir() || current.Mode.IsDir() {
		return old.Mode.IsDir() == current.Mode.IsDir() && old.List == current.List
	}
	return old.Name == current.Name && isFileOrLink(current.Mode) && plainMode(old.Mode) == plainMode(current.Mode) &&
		old.Target == current.Target && slices.Equal(old.Extents, current.Extents)
}

func (d *differ) add(ch *change) error {
	if !ch.old.exists() && !ch.current.exists() {
		return nil
	}
	if ch.barred == nil {
		ch.barred = ch.refusalByKind()
	}
	if d.list = append(d.list, ch); len(d.list) > maxChanges {
		return fmt.Errorf("%w: at most %d files may change", ErrLimit, maxChanges)
	}
	if ch.isReadable() {
		d.size += ch.old.node.Size() + ch.current.node.Size()
	}
	if d.size > maxChangedSize {
		return fmt.Errorf("%w: the changed files may have %d MiB, old and new together", ErrLimit, maxChangedSize>>20)
	}
	return nil
}

func (ch *change) refusalByKind() error {
	switch {
	case !isFileOrLink(ch.current.node.Mode):
		return errSpecial
	case !ch.isReadable():
		return errLargeFile
	case ch.current.isLink() && path.Base(alias.Path(ch.current.path)) == ".gitmodules":
		return errLinkedRules
	}
	return nil
}

func (ch *change) isReadable() bool {
	return isFileOrLink(ch.current.node.Mode) && max(ch.old.node.Size(), ch.current.node.Size()) <= maxFileSize
}
