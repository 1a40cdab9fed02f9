package merkle

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/fxamacker/cbor/v2"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A Forest reads and writes the trees in one session of an object store, within Limits.
type Forest struct {
	*objects.Session
	Limits Limits
}

// Top returns the top directory of the tree ref. It fails if the tree exceeds the limits.
func (f Forest) Top(ref objects.Ref) (top Node, err error) {
	data, err := f.Get(ref)
	if err != nil {
		return top, err
	}
	if tree.Decoding.Unmarshal(data, &top) != nil || !top.valid() || !top.Mode.IsDir() {
		return top, objects.Corrupt("object %.12s is not a tree", ref)
	}
	return top, f.Limits.check(top.Below)
}

// PutTree stores the directory top as a tree of its own, and returns the tree's Ref.
func (f Forest) PutTree(top Node) (objects.Ref, error) {
	if err := f.Limits.check(top.Below); err != nil {
		return objects.Ref{}, err
	}
	top.Name = ""
	top.Opaque = false
	return f.put(top)
}

// put stores the encoding of value as an object.
func (f Forest) put(value any) (objects.Ref, error) {
	data, err := tree.Encoding.Marshal(value)
	if err != nil {
		return objects.Ref{}, err
	}
	return f.Put(data)
}

// Children returns the nodes in the directory dir, sorted by name. Any other kind of node has none. The stored list
// is not trusted: it must be well formed, and add up to dir.Below.
func (f Forest) Children(dir Node) ([]Node, error) {
	if dir.List.IsZero() {
		return nil, nil
	}
	data, err := f.Get(dir.List)
	if err != nil {
		return nil, err
	}
	children, ok := decodeChildren(data, dir.Below)
	if !ok {
		return nil, objects.Corrupt("object %.12s is not the directory that its parent describes", dir.List)
	}
	return children, nil
}

// decodeChildren decodes a directory's list, and reports whether the list is valid and adds up to want. A few bytes
// can decode to much memory, so it decodes one node at a time and stops as soon as the weight is too high.
func decodeChildren(data []byte, want Totals) (children []Node, ok bool) {
	var encoded []cbor.RawMessage
	if tree.Decoding.Unmarshal(data, &encoded) != nil {
		return nil, false
	}
	var found Totals
	for i, raw := range encoded {
		var child Node
		if tree.Decoding.Unmarshal(raw, &child) != nil || !child.valid() || !tree.ValidName(child.Name) {
			return nil, false
		}
		if i > 0 && children[i-1].Name >= child.Name {
			return nil, false
		}
		found.add(child)
		if found.Weight > want.Weight {
			return nil, false
		}
		children = append(children, child)
	}
	return children, found == want
}

// WithChildren returns dir holding the given nodes, which must be sorted by name. It refuses a list that is too long
// to be decoded again.
func (f Forest) WithChildren(dir Node, children []Node) (_ Node, err error) {
	dir.Below = Totals{}
	dir.List = objects.Ref{}
	for _, child := range children {
		dir.Below.add(child)
		if max(len(children), len(child.Extents)) > tree.MaxElements {
			return dir, fmt.Errorf("%w: a directory or a file may have %d parts", provider.ErrLimit, tree.MaxElements)
		}
	}
	if len(children) > 0 {
		dir.List, err = f.put(children)
	}
	return dir, err
}

// search returns the index at which the sorted children have name, or would have it.
func search(children []Node, name string) (int, bool) {
	return slices.BinarySearchFunc(children, name, func(n Node, name string) int {
		return strings.Compare(n.Name, name)
	})
}

// Lookup returns the node at path below dir. It follows no symbolic link.
func (f Forest) Lookup(dir Node, path string) (_ Node, found bool, _ error) {
	for name := range strings.SplitSeq(path, "/") {
		if name == "." {
			continue
		}
		children, err := f.Children(dir)
		if err != nil {
			return Node{}, false, err
		}
		i, found := search(children, name)
		if !found {
			return Node{}, false, nil
		}
		dir = children[i]
	}
	return dir, true, nil
}

// Graft returns dir with the tree other at path. It changes the inode numbers in other, so that no file of other
// becomes a hard link to a file of dir.
func (f Forest) Graft(dir Node, path string, other Node) (Node, error) {
	salt := sha256.Sum256([]byte(path))
	other, err := f.renumber(other, binary.BigEndian.Uint64(salt[:])&^1)
	if err != nil {
		return dir, err
	}
	return f.Replace(dir, path, &other)
}

// renumber returns n with salt mixed into every inode number in it and below it.
func (f Forest) renumber(n Node, salt uint64) (Node, error) {
	if n.Inode != 0 {
		n.Inode ^= salt
	}
	if !n.Below.HasLinks {
		return n, nil
	}
	children, err := f.Children(n)
	if err != nil {
		return n, err
	}
	for i := range children {
		if children[i], err = f.renumber(children[i], salt); err != nil {
			return n, err
		}
	}
	return f.WithChildren(n, children)
}

// Replace returns dir with the node with at path. If with is nil, Replace removes the node at path.
// If the parent of path is not a directory in dir, nothing changes.
func (f Forest) Replace(dir Node, path string, with *Node) (Node, error) {
	children, err := f.Children(dir)
	if err != nil {
		return dir, err
	}
	name, rest, deeper := strings.Cut(path, "/")
	i, found := search(children, name)
	switch {
	case deeper && found && children[i].Mode.IsDir():
		if children[i], err = f.Replace(children[i], rest, with); err != nil {
			return dir, err
		}
	case deeper, with == nil && !found:
		return dir, nil
	case with == nil:
		children = slices.Delete(children, i, i+1)
	default:
		if !found {
			children = slices.Insert(children, i, Node{})
		}
		children[i] = *with
		children[i].Name = name
	}
	return f.WithChildren(dir, children)
}
