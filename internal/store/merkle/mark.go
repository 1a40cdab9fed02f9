package merkle

import (
	"context"

	"github.com/sandbox/sandbox/internal/store/objects"
)

// A Marker finds the objects that trees are made of, as the mark phase of a garbage collection does.
type Marker struct {
	// Seen is the set of objects found so far.
	Seen map[objects.Ref]bool
	// Found, if set, is called once for each object, before the object is read.
	Found func(objects.Ref) error
	// listed is the set of directory lists that have been walked. Seen cannot tell, since a file may hold the same
	// bytes as a list.
	listed map[objects.Ref]bool
}

// Mark adds the objects of the tree ref to m.Seen. It reads directories, but no file's contents.
func (m *Marker) Mark(ctx context.Context, f Forest, ref objects.Ref) error {
	if m.Seen == nil {
		m.Seen = map[objects.Ref]bool{}
		m.listed = map[objects.Ref]bool{}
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

// add puts ref in m.Seen, and calls m.Found if ref is new.
func (m *Marker) add(ref objects.Ref) error {
	if ref.IsZero() || m.Seen[ref] {
		return nil
	}
	m.Seen[ref] = true
	if m.Found == nil {
		return nil
	}
	return m.Found(ref)
}
