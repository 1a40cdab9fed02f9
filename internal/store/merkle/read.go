package merkle

import (
	"context"
	"io"
	"reflect"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A visitor is called with each node and its path, and says whether to visit the node's children.
type visitor func(n Node, path string) (descend bool, _ error)

// each calls visit for n, which is at path, and then for the nodes below n, depth first.
func (f Forest) each(ctx context.Context, n Node, path string, visit visitor) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if descend, err := visit(n, path); !descend || err != nil {
		return err
	}
	children, err := f.Children(n)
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

// Entries calls visit for each entry of the tree top. It reads no file's contents.
func (f Forest) Entries(ctx context.Context, top Node, visit func(provider.Entry) error) error {
	return f.each(ctx, top, ".", func(n Node, path string) (bool, error) { return true, visit(n.entry(path)) })
}

// Write writes the tree top to w, depth first.
func (f Forest) Write(ctx context.Context, top Node, w provider.TreeWriter) error {
	type first struct {
		path string
		node Node
	}
	firsts := map[uint64]first{} // the first name of each hard-linked file, by inode
	return f.each(ctx, top, ".", func(n Node, path string) (bool, error) {
		if n.Inode != 0 {
			// Two names with one inode are linked only if all their other fields agree too.
			n.Name = ""
			if reflect.DeepEqual(firsts[n.Inode].node, n) {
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

// extent returns the contents of e, or nil for a hole.
func (f Forest) extent(ctx context.Context, e Extent) ([]byte, error) {
	if err := ctx.Err(); err != nil || e.Ref.IsZero() {
		return nil, err
	}
	data, err := f.Get(e.Ref)
	if err != nil {
		return nil, err
	}
	if int64(len(data)) != e.Size {
		return nil, objects.Corrupt("object %.12s has the wrong size", e.Ref)
	}
	return data, nil
}

// Open returns a reader of the contents of file, with zeros for its holes.
func (f Forest) Open(ctx context.Context, file Node) io.Reader {
	return &reader{ctx: ctx, forest: f, extents: file.Extents}
}

// A reader reads a file's extents in order. The unread part of the current extent is rest, or zeros bytes of a hole.
type reader struct {
	ctx     context.Context
	forest  Forest
	extents []Extent
	rest    []byte
	zeros   int64
}

func (r *reader) Read(p []byte) (_ int, err error) {
	for len(r.rest) == 0 && r.zeros == 0 {
		if len(r.extents) == 0 {
			return 0, io.EOF
		}
		if r.rest, err = r.forest.extent(r.ctx, r.extents[0]); err != nil {
			return 0, err
		}
		if r.rest == nil {
			r.zeros = r.extents[0].Size
		}
		r.extents = r.extents[1:]
	}
	if r.zeros > 0 {
		p = p[:min(int64(len(p)), r.zeros)]
		clear(p)
		r.zeros -= int64(len(p))
		return len(p), nil
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}
