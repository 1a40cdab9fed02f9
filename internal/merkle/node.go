// Package merkle stores directory trees as objects, so that equal parts are kept
// once and a change costs only its own path. docs/state.md gives the format.
package merkle

import (
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/fileops"
	"github.com/sandbox/sandbox/internal/objects"
	"github.com/sandbox/sandbox/internal/tree"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxFileSize = 1 << 50
	maxTotal    = 1 << 61
	maxTarget   = 4095
)

// A Node is one name in a tree. A tree's own object holds its top Node.
type Node struct {
	Name        string            `cbor:"1,keyasint,omitzero"`
	Mode        fs.FileMode       `cbor:"2,keyasint,omitzero"`
	UID         uint32            `cbor:"3,keyasint,omitzero"`
	GID         uint32            `cbor:"4,keyasint,omitzero"`
	Seconds     int64             `cbor:"5,keyasint,omitzero"`
	Nanoseconds int32             `cbor:"6,keyasint,omitzero"`
	Xattrs      map[string][]byte `cbor:"7,keyasint,omitempty"`
	Target      string            `cbor:"8,keyasint,omitzero"`
	Major       uint32            `cbor:"9,keyasint,omitzero"`
	Minor       uint32            `cbor:"10,keyasint,omitzero"`
	// Inode is shared by hard links, each of which has all the other fields too.
	Inode   uint64   `cbor:"11,keyasint,omitzero"`
	Extents []Extent `cbor:"12,keyasint,omitempty"`

	// List is the object that holds a directory's nodes, by name, if it has any.
	List objects.Ref `cbor:"13,keyasint,omitzero"`
	// Entries and Bytes count all below a directory. They are checked on the way
	// down, so the top alone says how far a tree can expand.
	Entries int64 `cbor:"14,keyasint,omitzero"`
	Bytes   int64 `cbor:"15,keyasint,omitzero"`

	Removed bool `cbor:"16,keyasint,omitzero"`
	Opaque  bool `cbor:"17,keyasint,omitzero"`
}

// An Extent is a part of a file: an object, or without one a hole.
type Extent struct {
	Size int64       `cbor:"1,keyasint"`
	Ref  objects.Ref `cbor:"2,keyasint,omitzero"`
}

func nodeOf(name string, e provider.Entry) Node {
	if e.Removed {
		return Node{Name: name, Removed: true}
	}
	n := Node{
		Name: name, Mode: e.Mode, UID: e.UID, GID: e.GID, Seconds: e.ModTime.Unix(), Nanoseconds: int32(e.ModTime.Nanosecond()),
		Target: e.Target, Major: e.Major, Minor: e.Minor, Opaque: e.Opaque,
	}
	for name, value := range e.Xattrs {
		if n.Xattrs == nil {
			n.Xattrs = map[string][]byte{}
		}
		if tree.KeepsXattr(name) {
			n.Xattrs[name] = value
		}
	}
	return n
}

func (n Node) entry(path string) provider.Entry {
	return provider.Entry{
		Path: path, Mode: n.Mode, UID: n.UID, GID: n.GID, ModTime: time.Unix(n.Seconds, int64(n.Nanoseconds)), Xattrs: n.Xattrs,
		Target: n.Target, Major: n.Major, Minor: n.Minor, Removed: n.Removed, Opaque: n.Opaque,
	}
}

// stored counts the bytes of a file or under a directory, without holes.
func (n Node) stored() int64 {
	total := n.Bytes
	for _, extent := range n.Extents {
		if !extent.Ref.IsZero() {
			total += extent.Size
		}
	}
	return total
}

var types = []fs.FileMode{0, fs.ModeDir, fs.ModeSymlink, fs.ModeNamedPipe, fs.ModeSocket, fs.ModeDevice, fs.ModeDevice | fs.ModeCharDevice}

func (n Node) valid() bool {
	var size int64
	for _, extent := range n.Extents {
		if size += extent.Size; extent.Size <= 0 || extent.Size > maxFileSize || size > maxFileSize {
			return false
		}
	}
	isDir, isLink := n.Mode.IsDir(), n.Mode&fs.ModeSymlink != 0
	return slices.Contains(types, n.Mode&^fileops.ModeBits) && n.Nanoseconds >= 0 && n.Nanoseconds < 1e9 &&
		isLink == (n.Target != "") && len(n.Target) <= maxTarget && !strings.ContainsRune(n.Target, 0) &&
		(size == 0 || n.Mode.IsRegular() && !n.Removed) &&
		n.Entries >= 0 && n.Entries < maxTotal && n.Bytes >= 0 && n.Bytes < maxTotal && n.List.IsZero() == (n.Entries == 0) &&
		(n.Entries > 0 || n.Bytes == 0) && (isDir && n.Inode == 0 && !n.Removed || !isDir && n.Entries == 0 && !n.Opaque)
}

func totals(children []Node) (entries, bytes int64) {
	for _, child := range children {
		entries, bytes = min(entries+1+child.Entries, maxTotal), min(bytes+child.stored(), maxTotal)
	}
	return entries, bytes
}

// Limits bound a tree.
type Limits struct{ Entries, Bytes int64 }

func (l Limits) check(entries, bytes int64) error {
	switch {
	case entries > l.Entries:
		return fmt.Errorf("%w: a snapshot may hold %d files", provider.ErrLimit, l.Entries)
	case bytes > l.Bytes:
		return fmt.Errorf("%w: a snapshot may hold %d MiB", provider.ErrLimit, l.Bytes>>20)
	}
	return nil
}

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
	return top, f.Limits.check(top.Entries, top.Bytes)
}

// Plant makes a tree of a directory.
func (f Forest) Plant(top Node) (objects.Ref, error) {
	if err := f.Limits.check(top.Entries, top.Bytes); err != nil {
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
	ok := tree.Decoding.Unmarshal(data, &children) == nil
	for i, child := range children {
		ok = ok && child.valid() && tree.ValidName(child.Name) && (i == 0 || children[i-1].Name < child.Name)
	}
	if entries, bytes := totals(children); !ok || entries != dir.Entries || bytes != dir.Bytes {
		return nil, objects.Corrupt("object %.12s is not the directory that its parent describes", dir.List)
	}
	return children, nil
}

func (f Forest) withChildren(dir Node, children []Node) (_ Node, err error) {
	dir.Entries, dir.Bytes = totals(children)
	if dir.List = (objects.Ref{}); len(children) > 0 {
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
