package merkle

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A Builder is a [provider.TreeWriter] that stores contents as they come, and
// then lays what it was given over an older tree.
type Builder struct {
	forest Forest
	// Layer keeps removals and opaque marks, for a tree that will lie over an image.
	Layer bool
	// NoOwners is for a source that has none, nor attributes. A file then keeps
	// those that it had, and a new one gets its directory's owner.
	NoOwners bool
	// Allowance, if set, is shared with other builders.
	Allowance *Allowance
	// OnOmit, if set, is told of each path that the source omits or that no tree can hold, and the
	// builder goes on. The older tree's file then stays at that path. Otherwise such a path is an error.
	OnOmit func(path string, cause error)

	top      *change
	file     *change // the one that contents are for
	filePath string
	fileSize int64
	// isSkipping says that the contents that come are those of an omitted file.
	isSkipping bool
	chunker    chunker
	// taken bounds the memory that the changes take, as well as the tree.
	taken Totals
}

// An Allowance holds several builders to the memory that one may take. The zero value is ready for use.
type Allowance struct{ weight atomic.Int64 }

func (a *Allowance) take(weight int64) error {
	if a != nil && a.weight.Add(weight) > maxWeight {
		return fmt.Errorf("%w: the changes in one save may have %d MiB of names and attributes",
			ErrTooManyNames, maxWeight>>20)
	}
	return nil
}

type change struct {
	Node
	children map[string]*change
	// isOmitted says that neither this change nor any under it counts.
	isOmitted bool
}

// NewBuilder starts a tree.
func (f Forest) NewBuilder() *Builder { return &Builder{forest: f} }

// find stops early at a change that is omitted.
func (b *Builder) find(path string) *change {
	at := b.top
	for name := range strings.SplitSeq(path, "/") {
		if at != nil && !at.isOmitted && path != "." {
			at = at.children[name]
		}
	}
	return at
}

func (b *Builder) remember(weight int64) error {
	b.taken.Weight += weight
	return cmp.Or(b.forest.Limits.check(b.taken), b.Allowance.take(weight))
}

var errMisplaced = errors.New("it is malformed or out of place")

func checkSizes(n Node) error {
	switch {
	case len(n.Name) > tree.MaxName:
		return fmt.Errorf("%w: a name may have %d bytes", provider.ErrLimit, tree.MaxName)
	case len(n.Target) > maxTarget:
		return fmt.Errorf("%w: a link's target may have %d bytes", provider.ErrLimit, maxTarget)
	}
	return tree.CheckXattrs(n.Xattrs)
}

// Entry implements [provider.TreeWriter].
func (b *Builder) Entry(e provider.Entry) error {
	if err := b.endChunk(); err != nil {
		return err
	}
	b.file, b.filePath, b.fileSize, b.isSkipping = nil, e.Path, 0, false
	dir, name := splitPath(e.Path)
	c := &change{Node: nodeOf(name, e)}
	parent := b.find(dir)
	if parent != nil && (parent.isOmitted || parent.children[name] != nil && parent.children[name].isOmitted) {
		b.isSkipping = true
		return b.remember(1) // so that they cannot come for ever
	}
	if cause := b.reasonToOmit(e, c.Node); cause != nil {
		return b.omit(e.Path, cause)
	}
	if e.Path == "." && b.top == nil && c.valid() && c.Mode.IsDir() {
		b.top = c
		return nil
	}
	switch {
	case parent == nil, !parent.Mode.IsDir(), parent.children[name] != nil, !tree.ValidName(name):
		return errMisplaced
	case e.SameAs != "":
		if c.Node = b.link(e.SameAs); c.Inode == 0 {
			return errMisplaced
		}
		c.Name = name
	case !c.valid():
		return errMisplaced
	case c.Mode.IsRegular() && !c.Removed:
		b.file = c
	}
	if parent.children == nil {
		parent.children = map[string]*change{}
	}
	parent.children[name] = c
	b.taken.Entries++
	return b.remember(c.weight())
}

func splitPath(path string) (dir, name string) {
	slash := strings.LastIndexByte(path, '/')
	if slash < 0 {
		return ".", path
	}
	return path[:slash], strings.Clone(path[slash+1:])
}

// link numbers an earlier file by what it is, so that the same tree gets the same numbers.
func (b *Builder) link(path string) Node {
	first := b.find(path)
	if first == nil || first.Mode.IsDir() || first.Removed {
		return Node{}
	}
	if first.Inode == 0 {
		sum := sha256.Sum256(fmt.Append(nil, path, first.Node))
		first.Inode = binary.BigEndian.Uint64(sum[:]) | 1
	}
	return first.Node
}

// Data implements [provider.TreeWriter].
func (b *Builder) Data(p []byte) error {
	if err := b.grow(int64(len(p))); err != nil || b.isSkipping {
		return err
	}
	b.taken.Bytes += int64(len(p))
	for complete := false; len(p) > 0; {
		if p, complete = b.chunker.take(p); complete {
			if err := b.endChunk(); err != nil {
				return err
			}
		}
	}
	return nil
}

// Hole implements [provider.TreeWriter].
func (b *Builder) Hole(size int64) error {
	if err := b.grow(size); err != nil || b.isSkipping {
		return err
	}
	if err := b.endChunk(); err != nil {
		return err
	}
	if last := len(b.file.Extents) - 1; last >= 0 && b.file.Extents[last].Ref.IsZero() {
		b.file.Extents[last].Size += size
		return b.remember(1) // so that they cannot come for ever
	}
	b.file.Extents = append(b.file.Extents, Extent{Size: size})
	return b.remember(extentCost)
}

func (b *Builder) grow(size int64) error {
	if b.isSkipping {
		return nil
	}
	if b.file == nil || size <= 0 {
		return errMisplaced
	}
	if size > maxFileSize-b.fileSize {
		return b.omit(b.filePath, errFileTooLarge)
	}
	b.fileSize += size
	return nil
}

func (b *Builder) endChunk() error {
	if len(b.chunker.chunk) == 0 {
		return nil
	}
	defer b.chunker.reset()
	ref, err := b.forest.Put(b.chunker.chunk)
	if err != nil {
		return err
	}
	b.file.Extents = append(b.file.Extents, Extent{int64(len(b.chunker.chunk)), ref})
	return b.remember(extentCost)
}

// Over returns base, which may be the zero Node, with the changes made to it.
func (b *Builder) Over(base Node) (Node, error) {
	if err := b.endChunk(); err != nil || b.top == nil {
		return base, err
	}
	b.top.Opaque = false
	return b.merge(".", b.top, base, Node{}, b.Layer)
}

// merge keeps marks only while something may lie under the directory.
func (b *Builder) merge(path string, c *change, old, parent Node, marks bool) (Node, error) {
	node, existed := c.Node, old.Name != "" || old.Mode != 0
	if b.NoOwners && !node.Removed {
		if node.UID, node.GID = parent.UID, parent.GID; existed && !old.Removed && old.Mode.Type() == node.Mode.Type() {
			node.UID, node.GID = old.UID, old.GID
			if node.Xattrs == nil {
				node.Xattrs = maps.Clone(old.Xattrs)
				delete(node.Xattrs, "security.capability") // as a write would
			}
		}
	}
	if !node.Mode.IsDir() {
		return node, nil
	}
	if node.Opaque {
		old = Node{}
	}
	node.Opaque = marks && (node.Opaque || old.Opaque || existed && !old.Mode.IsDir())
	marks = marks && !node.Opaque
	before, err := b.forest.children(old)
	if err != nil {
		return node, err
	}
	changed := make([]Node, 0, len(c.children))
	for _, name := range slices.Sorted(maps.Keys(c.children)) {
		if c.children[name].isOmitted {
			continue
		}
		var previous Node
		if i, found := search(before, name); found {
			previous = before[i]
		}
		child, err := b.merge(tree.Join(path, name), c.children[name], previous, node, marks)
		if err != nil {
			return node, err
		}
		changed = append(changed, child)
	}
	for {
		merged, err := b.forest.withChildren(node, overlay(before, changed, marks))
		if b.OnOmit == nil || len(changed) == 0 || !errors.Is(err, provider.ErrLimit) {
			return merged, err
		}
		changed = b.omitHeaviest(path, changed, err)
	}
}

// overlay returns a directory's nodes with the changed ones in their places. Both lists are sorted by name.
func overlay(before, changed []Node, keepRemovals bool) []Node {
	children := make([]Node, 0, len(before)+len(changed))
	for _, child := range changed {
		i, found := search(before, child.Name)
		children = append(children, before[:i]...)
		if found {
			i++
		}
		before = before[i:]
		if keepRemovals || !child.Removed {
			children = append(children, child)
		}
	}
	return append(children, before...)
}
