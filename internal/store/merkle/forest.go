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

// A Forest is the trees in a session.
type Forest struct {
	*objects.Session
	Limits Limits
}

// Top returns a tree's top directory, if it is within the limits.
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

// Plant makes a tree of a directory.
func (f Forest) Plant(top Node) (objects.Ref, error) {
	if err := f.Limits.check(top.Below); err != nil {
		return objects.Ref{}, err
	}
	top.Name, top.Opaque = "", false
	return f.put(top)
}

func (f Forest) put(value any) (objects.Ref, error) {
	data, err := tree.Encoding.Marshal(value)
	if err != nil {
		return objects.Ref{}, err
	}
	return f.Put(data)
}

func (f Forest) children(dir Node) (children []Node, err error) {
	if dir.List.IsZero() {
		return nil, nil
	}
	data, err := f.Get(dir.List)
	if err != nil {
		return nil, err
	}
	// One at a time, since a few bytes can decode to a lot.
	var encoded []cbor.RawMessage
	var found Totals
	ok := tree.Decoding.Unmarshal(data, &encoded) == nil
	for i := 0; ok && i < len(encoded); i++ {
		var child Node
		ok = tree.Decoding.Unmarshal(encoded[i], &child) == nil && child.valid() && tree.ValidName(child.Name) && (i == 0 || children[i-1].Name < child.Name)
		found.add(child)
		ok, children = ok && found.Weight <= dir.Below.Weight, append(children, child)
	}
	if !ok || found != dir.Below {
		return nil, objects.Corrupt("object %.12s is not the directory that its parent describes", dir.List)
	}
	return children, nil
}

// withChildren refuses what could not be decoded again.
func (f Forest) withChildren(dir Node, children []Node) (_ Node, err error) {
	dir.Below, dir.List = Totals{}, objects.Ref{}
	for _, child := range children {
		if dir.Below.add(child); max(len(children), len(child.Extents)) > tree.MaxElements {
			return dir, fmt.Errorf("%w: a directory or a file may have %d parts", provider.ErrLimit, tree.MaxElements)
		}
	}
	if len(children) > 0 {
		dir.List, err = f.put(children)
	}
	return dir, err
}

func search(children []Node, name string) (int, bool) {
	return slices.BinarySearchFunc(children, name, func(n Node, name string) int { return strings.Compare(n.Name, name) })
}

// Lookup finds a path under dir, and follows no link.
func (f Forest) Lookup(dir Node, path string) (_ Node, found bool, _ error) {
	for name := range strings.SplitSeq(path, "/") {
		if name == "." {
			continue
		}
		children, err := f.children(dir)
		i, found := search(children, name)
		if !found {
			return Node{}, false, err
		}
		dir = children[i]
	}
	return dir, true, nil
}

// Graft puts another tree at path, whose hard links stay its own.
func (f Forest) Graft(dir Node, path string, other Node) (Node, error) {
	salt := sha256.Sum256([]byte(path))
	other, err := f.renumber(other, binary.BigEndian.Uint64(salt[:])&^1)
	if err != nil {
		return dir, err
	}
	return f.Replace(dir, path, &other)
}

func (f Forest) renumber(n Node, salt uint64) (Node, error) {
	if n.Inode != 0 {
		n.Inode ^= salt
	}
	if !n.Below.HasLinks {
		return n, nil
	}
	children, err := f.children(n)
	for i := 0; i < len(children) && err == nil; i++ {
		children[i], err = f.renumber(children[i], salt)
	}
	if err != nil {
		return n, err
	}
	return f.withChildren(n, children)
}

// Replace returns dir with another node at path, or with none if that is nil.
// If the path's parent is not a directory there, nothing changes.
func (f Forest) Replace(dir Node, path string, with *Node) (Node, error) {
	children, err := f.children(dir)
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
	return f.withChildren(dir, children)
}
