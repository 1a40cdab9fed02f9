package merkle

import (
	"context"
	"io"
	"reflect"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// each visits a node and, where visit says so, all below it.
func (f Forest) each(ctx context.Context, n Node, path string, visit func(Node, string) (descend bool, _ error)) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if descend, err := visit(n, path); !descend || err != nil {
		return err
	}
	children, err := f.children(n)
	if err != nil {
		return tree.At(path, err)
	}
	for _, child := range children {
		if err := f.each(ctx, child, tree.Join(path, child.Name), visit); err != nil {
			return err
		}
	}
	return nil
}

// Entries visits a tree's, and reads no file.
func (f Forest) Entries(ctx context.Context, top Node, visit func(provider.Entry) error) error {
	return f.each(ctx, top, ".", func(n Node, path string) (bool, error) { return true, visit(n.entry(path)) })
}

// Write writes a tree, depth first.
func (f Forest) Write(ctx context.Context, top Node, w provider.TreeWriter) error {
	type first struct {
		path string
		node Node
	}
	firsts := map[uint64]first{}
	return f.each(ctx, top, ".", func(n Node, path string) (bool, error) {
		if n.Inode != 0 {
			// Names are linked only if all else about them agrees too.
			if n.Name = ""; reflect.DeepEqual(firsts[n.Inode].node, n) {
				return false, w.Entry(provider.Entry{Path: path, SameAs: firsts[n.Inode].path})
			}
			firsts[n.Inode] = first{path, n}
		}
		if err := w.Entry(n.entry(path)); err != nil {
			return false, err
		}
		for _, extent := range n.Extents {
			data, err := f.extent(ctx, extent)
			switch {
			case err != nil:
				return false, tree.At(path, err)
			case data == nil:
				err = w.Hole(extent.Size)
			default:
				err = w.Data(data)
			}
			if err != nil {
				return false, err
			}
		}
		return true, nil
	})
}

// extent returns nil for a hole.
func (f Forest) extent(ctx context.Context, e Extent) ([]byte, error) {
	if err := ctx.Err(); err != nil || e.Ref.IsZero() {
		return nil, err
	}
	data, err := f.Get(e.Ref)
	if err == nil && int64(len(data)) != e.Size {
		return nil, objects.Corrupt("object %.12s has the wrong size", e.Ref)
	}
	return data, err
}

// Open reads a file that has no holes.
func (f Forest) Open(ctx context.Context, file Node) io.Reader {
	return &reader{ctx: ctx, forest: f, extents: file.Extents}
}

type reader struct {
	ctx     context.Context
	forest  Forest
	extents []Extent
	rest    []byte
}

func (r *reader) Read(p []byte) (_ int, err error) {
	for len(r.rest) == 0 {
		if len(r.extents) == 0 {
			return 0, io.EOF
		}
		if r.rest, err = r.forest.extent(r.ctx, r.extents[0]); err != nil {
			return 0, err
		}
		r.extents = r.extents[1:]
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// A Marker finds the objects that trees are made of.
type Marker struct {
	Seen map[objects.Ref]bool
	// Found, if set, is called once for each object, before that is read.
	Found func(objects.Ref) error
	// listed is apart from Seen, since a file may hold the same bytes as a directory's list.
	listed map[objects.Ref]bool
}

// Mark adds a tree's objects. It reads only those of directories.
func (m *Marker) Mark(ctx context.Context, f Forest, ref objects.Ref) error {
	if m.Seen == nil {
		m.Seen, m.listed = map[objects.Ref]bool{}, map[objects.Ref]bool{}
	}
	if err := m.add(ref); err != nil {
		return err
	}
	top, err := f.Top(ref)
	if err != nil {
		return err
	}
	return f.each(ctx, top, ".", func(n Node, _ string) (bool, error) {
		for _, extent := range n.Extents {
			if err := m.add(extent.Ref); err != nil {
				return false, err
			}
		}
		isNew := !m.listed[n.List]
		m.listed[n.List] = true
		return isNew, m.add(n.List)
	})
}

func (m *Marker) add(ref objects.Ref) error {
	if ref.IsZero() || m.Seen[ref] {
		return nil
	}
	if m.Seen[ref] = true; m.Found == nil {
		return nil
	}
	return m.Found(ref)
}

// Diff reports each path at which two trees differ, with nil for the side that
// lacks it. It reads no directory that is the same in both, and counts a
// directory's time as no difference.
func (f Forest) Diff(ctx context.Context, old, current Node, report func(path string, old, current *Node)) error {
	return f.diff(ctx, ".", &old, &current, report)
}

func (f Forest) diff(ctx context.Context, path string, old, current *Node, report func(string, *Node, *Node)) (err error) {
	var sides [2]Node
	for i, n := range []*Node{old, current} {
		if n != nil {
			sides[i] = *n
		}
	}
	if old == nil || current == nil || !reflect.DeepEqual(old.essence(), current.essence()) {
		report(path, old, current)
	}
	if sides[0].List == sides[1].List {
		return ctx.Err()
	}
	var lists [2][]Node
	for i := range lists {
		if lists[i], err = f.children(sides[i]); err != nil {
			return err
		}
	}
	for a, b := lists[0], lists[1]; len(a)+len(b) > 0 && err == nil; {
		switch {
		case len(b) == 0 || len(a) > 0 && a[0].Name < b[0].Name:
			err, a = f.diff(ctx, tree.Join(path, a[0].Name), &a[0], nil, report), a[1:]
		case len(a) == 0 || b[0].Name < a[0].Name:
			err, b = f.diff(ctx, tree.Join(path, b[0].Name), nil, &b[0], report), b[1:]
		default:
			err, a, b = f.diff(ctx, tree.Join(path, a[0].Name), &a[0], &b[0], report), a[1:], b[1:]
		}
	}
	return err
}

func (n Node) essence() Node {
	if n.Inode = 0; n.Mode.IsDir() {
		n.Seconds, n.Nanoseconds, n.List, n.Below = 0, 0, objects.Ref{}, Totals{}
	}
	return n
}
