// Package merkle stores directory trees as objects, so that equal parts are kept
// once and a change costs only its own path. docs/state.md gives the format.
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
	// These two are part of the format: each stored Weight is checked against them.
	nodeCost   = 256
	extentCost = 64
	// entryCost is counted towards the size for each name, which takes a block or an inode.
	entryCost = 4096
	maxTarget = 4095
)

// A Node is one name in a tree. A tree's own object holds its top Node. Unknown
// keys are ignored, so a new one takes a new version of the manifest.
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
	List  objects.Ref `cbor:"13,keyasint,omitzero"`
	Below Totals      `cbor:"14,keyasint,omitzero"`

	Removed bool `cbor:"15,keyasint,omitzero"`
	Opaque  bool `cbor:"16,keyasint,omitzero"`
}

// Totals describe all below a directory. They are checked on the way down, so the
// top alone says how far a tree can expand.
type Totals struct {
	Entries int64 `cbor:"1,keyasint,omitzero"`
	// Bytes are those of the contents, without holes.
	Bytes int64 `cbor:"2,keyasint,omitzero"`
	// Weight is about what the nodes and their whole paths take in memory.
	Weight   int64 `cbor:"3,keyasint,omitzero"`
	Height   int64 `cbor:"4,keyasint,omitzero"`
	HasLinks bool  `cbor:"5,keyasint,omitzero"`
}

func (t *Totals) add(child Node) {
	path := int64(len(child.Name)+1) * child.Below.Entries
	t.Entries, t.Bytes = min(t.Entries+1+child.Below.Entries, maxTotal), min(t.Bytes+child.stored(), maxTotal)
	t.Weight = min(t.Weight+child.weight()+child.Below.Weight+path, maxTotal)
	t.Height, t.HasLinks = max(t.Height, child.Below.Height+1), t.HasLinks || child.Below.HasLinks || child.Inode != 0
}

func (n Node) weight() int64 {
	weight := nodeCost + len(n.Name) + len(n.Target) + extentCost*len(n.Extents)
	for name, value := range n.Xattrs {
		weight += extentCost + len(name) + len(value)
	}
	return int64(weight)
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
	total := n.Below.Bytes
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
		isLink == (n.Target != "") && len(n.Target) <= maxTarget && len(n.Xattrs) <= tree.MaxXattrs && !strings.ContainsRune(n.Target, 0) &&
		(size == 0 || n.Mode.IsRegular() && !n.Removed) &&
		min(n.Below.Entries, n.Below.Bytes, n.Below.Weight, n.Below.Height) >= 0 && max(n.Below.Entries, n.Below.Bytes, n.Below.Weight, n.Below.Height) < maxTotal &&
		n.List.IsZero() == (n.Below == Totals{}) && (!n.Removed || n.Inode == 0) &&
		(isDir && n.Inode == 0 && !n.Removed || !isDir && n.List.IsZero() && !n.Opaque)
}

// Limits bound a tree.
type Limits struct{ Entries, Bytes int64 }

func (l Limits) check(t Totals) error {
	switch {
	case t.Entries > l.Entries, t.Weight > maxWeight:
		return fmt.Errorf("%w: a snapshot may hold %d files, and %d MiB of names and attributes",
			ErrTooManyNames, l.Entries, maxWeight>>20)
	case t.Bytes+t.Weight+t.Entries*entryCost > l.Bytes:
		return &TooLargeError{Limit: l.Bytes, Excess: t.Bytes + t.Weight + t.Entries*entryCost - l.Bytes}
	case t.Height > tree.MaxDepth+1:
		return tree.ErrTooDeep
	}
	return nil
}
