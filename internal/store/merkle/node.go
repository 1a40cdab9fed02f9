// Package merkle stores directory trees as objects, so that equal parts are kept once, and a change rewrites only the
// directories above it. docs/state.md gives the format.
//
// A node is one name in a tree. A directory's node refers to a list, which is the object that holds its children.
// A file's node refers to extents, each of which is a chunk of contents or a hole. The weight of a node estimates
// the memory that it takes when decoded. Weights are limited, since a tree may come from a hostile source.
package merkle

import (
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxFileSize = 1 << 50
	maxTotal    = 1 << 52
	maxWeight   = 1 << 30
	// nodeCost and extentCost are part of the format: each stored Weight is checked against them.
	nodeCost   = 256
	extentCost = 64
	// entryCost is counted towards the size for each name, which takes a block or an inode.
	entryCost = 4096
	maxTarget = 4095
)

// A Node is one name in a tree. The object that a tree's Ref names holds the top Node. Unknown
// keys are ignored, so a new key needs a new version of the manifest.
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
	// Inode is nonzero for hard links, which share the number. Each link has all the other fields too.
	Inode   uint64   `cbor:"11,keyasint,omitzero"`
	Extents []Extent `cbor:"12,keyasint,omitempty"`

	// List is the object that holds a directory's children, sorted by name. It is zero for an empty directory.
	List  objects.Ref `cbor:"13,keyasint,omitzero"`
	Below Totals      `cbor:"14,keyasint,omitzero"`

	// Removed marks a name that a layer deletes, and Opaque a directory that hides the lower layers' contents.
	Removed bool `cbor:"15,keyasint,omitzero"`
	Opaque  bool `cbor:"16,keyasint,omitzero"`
}

// Totals add up everything below a directory. Each directory's are checked as it is read, so the
// top's alone say how large a tree can be.
type Totals struct {
	Entries int64 `cbor:"1,keyasint,omitzero"`
	// Bytes counts the contents of files, without holes.
	Bytes int64 `cbor:"2,keyasint,omitzero"`
	// Weight estimates the memory that the nodes and their whole paths take.
	Weight   int64 `cbor:"3,keyasint,omitzero"`
	Height   int64 `cbor:"4,keyasint,omitzero"`
	HasLinks bool  `cbor:"5,keyasint,omitzero"`
}

// add counts child and everything below it. The sums stop at maxTotal, so that they cannot overflow.
func (t *Totals) add(child Node) {
	pathBytes := int64(len(child.Name)+1) * child.Below.Entries // the child's name is in each path below it
	t.Entries = min(t.Entries+1+child.Below.Entries, maxTotal)
	t.Bytes = min(t.Bytes+child.stored(), maxTotal)
	t.Weight = min(t.Weight+child.weight()+child.Below.Weight+pathBytes, maxTotal)
	t.Height = max(t.Height, child.Below.Height+1)
	t.HasLinks = t.HasLinks || child.Below.HasLinks || child.Inode != 0
}

// valid reports whether every total is in range.
func (t Totals) valid() bool {
	return min(t.Entries, t.Bytes, t.Weight, t.Height) >= 0 && max(t.Entries, t.Bytes, t.Weight, t.Height) < maxTotal
}

// weight estimates the memory that n takes, without the nodes below it.
func (n Node) weight() int64 {
	weight := nodeCost + len(n.Name) + len(n.Target) + extentCost*len(n.Extents)
	for name, value := range n.Xattrs {
		weight += extentCost + len(name) + len(value)
	}
	return int64(weight)
}

// An Extent is a part of a file: the object Ref, or a hole if Ref is zero.
type Extent struct {
	Size int64       `cbor:"1,keyasint"`
	Ref  objects.Ref `cbor:"2,keyasint,omitzero"`
}

// nodeOf returns the node for the entry e, without contents, and with only the attributes that a tree keeps.
func nodeOf(name string, e provider.Entry) Node {
	if e.Removed {
		return Node{Name: name, Removed: true}
	}
	n := Node{
		Name: name, Mode: e.Mode, UID: e.UID, GID: e.GID,
		Seconds: e.ModTime.Unix(), Nanoseconds: int32(e.ModTime.Nanosecond()),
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

// entry is the reverse of nodeOf.
func (n Node) entry(path string) provider.Entry {
	return provider.Entry{
		Path: path, Mode: n.Mode, UID: n.UID, GID: n.GID,
		ModTime: time.Unix(n.Seconds, int64(n.Nanoseconds)), Xattrs: n.Xattrs,
		Target: n.Target, Major: n.Major, Minor: n.Minor, Removed: n.Removed, Opaque: n.Opaque,
	}
}

// stored counts the bytes of a file or under a directory, without holes.
func (n Node) stored() int64 {
	total := n.Below.Bytes
	for _, extent := range n.Extents {
		if !extent.Ref.IsZero() {
			total += extent.Size
		}
	}
	return total
}

// fileTypes are the types that a node may have. Zero is a regular file.
var fileTypes = []fs.FileMode{
	0, fs.ModeDir, fs.ModeSymlink, fs.ModeNamedPipe, fs.ModeSocket, fs.ModeDevice, fs.ModeDevice | fs.ModeCharDevice,
}

// valid reports whether the fields of n, apart from its name, are in range and agree with each other.
func (n Node) valid() bool {
	var size int64
	for _, extent := range n.Extents {
		size += extent.Size
		if extent.Size <= 0 || extent.Size > maxFileSize || size > maxFileSize {
			return false
		}
	}
	isSymlink := n.Mode&fs.ModeSymlink != 0
	switch {
	case !slices.Contains(fileTypes, n.Mode&^fileops.ModeBits),
		n.Nanoseconds < 0 || n.Nanoseconds >= 1e9,
		isSymlink != (n.Target != ""),
		len(n.Target) > maxTarget || strings.ContainsRune(n.Target, 0),
		len(n.Xattrs) > tree.MaxXattrs,
		size != 0 && (!n.Mode.IsRegular() || n.Removed),
		!n.Below.valid(),
		n.List.IsZero() != (n.Below == Totals{}),
		n.Removed && n.Inode != 0:
		return false
	case n.Mode.IsDir():
		return n.Inode == 0 && !n.Removed
	}
	return n.List.IsZero() && !n.Opaque
}

// Limits bound the number of names in a tree, and its size.
type Limits struct{ Entries, Bytes int64 }

// check returns an error that names the limit which t exceeds, or nil.
func (l Limits) check(t Totals) error {
	size := t.Bytes + t.Weight + t.Entries*entryCost
	switch {
	case t.Entries > l.Entries, t.Weight > maxWeight:
		return fmt.Errorf("%w: a snapshot may hold %d files, and %d MiB of names and attributes",
			ErrTooManyNames, l.Entries, maxWeight>>20)
	case size > l.Bytes:
		return &TooLargeError{Limit: l.Bytes, Excess: size - l.Bytes}
	case t.Height > tree.MaxDepth+1:
		return tree.ErrTooDeep
	}
	return nil
}
