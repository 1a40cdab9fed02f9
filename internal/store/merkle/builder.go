package merkle

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/store/chunker"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A Builder is a [provider.TreeWriter] that stores file contents as they arrive, and collects the entries as changes
// in memory. [Builder.Over] then applies the changes to an older tree.
type Builder struct {
	forest Forest
	// Layer keeps removals and opaque marks, for a tree that will be an overlay's layer over an image.
	Layer bool
	// NoOwners is for a source that has no owners and no extended attributes. A file then keeps
	// those of the older tree, and a new file gets its directory's owner.
	NoOwners bool
	// Allowance, if set, is a memory limit that this builder shares with others.
	Allowance *Allowance
	// OnOmit, if set, is told of each path that the source omits or that no tree can hold, and the
	// builder goes on. The older tree's file then stays at that path. Otherwise such a path is an error.
	OnOmit func(path string, cause error)

	top *change
	// file is the regular file that Data and Hole add to, or nil.
	file     *change
	filePath string
	fileSize int64
	// isSkipping says that Data and Hole are being given the contents of an omitted file.
	isSkipping bool
	chunker    chunker.Chunker
	// taken is what the changes add up to. Checking it bounds the builder's memory as well as the tree.
	taken Totals
}

// An Allowance limits several builders together to the memory that one builder may take. The zero value is ready
// for use.
type Allowance struct{ weight atomic.Int64 }

// take counts weight, and fails once the allowance is exceeded. A nil Allowance has no limit.
func (a *Allowance) take(weight int64) error {
	if a != nil && a.weight.Add(weight) > maxWeight {
		return fmt.Errorf("%w: the changes in one save may have %d MiB of names and attributes",
			ErrTooManyNames, maxWeight>>20)
	}
	return nil
}

// A change is an entry that the builder was given, with the changes below it by name.
type change struct {
	Node
	children map[string]*change
	// isOmitted says that this change and all below it are left out of the tree.
	isOmitted bool
}

// NewBuilder returns a Builder that stores its objects in f.
func (f Forest) NewBuilder() *Builder { return &Builder{forest: f} }

// find returns the change at path, or nil. If a directory above path is omitted, find returns that directory.
func (b *Builder) find(path string) *change {
	at := b.top
	for name := range strings.SplitSeq(path, "/") {
		if at != nil && !at.isOmitted && path != "." {
			at = at.children[name]
		}
	}
	return at
}

// addWeight counts memory that the changes take, and fails once a limit is exceeded.
func (b *Builder) addWeight(weight int64) error {
	b.taken.Weight += weight
	allowanceErr := b.Allowance.take(weight) // other builders must see the weight even if this one fails
	if err := b.forest.Limits.check(b.taken); err != nil {
		return err
	}
	return allowanceErr
}

var errMisplaced = errors.New("the entry is malformed or out of place")

// checkSizes refuses a node whose name, link target or extended attributes are too large.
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
	b.file = nil
	b.filePath = e.Path
	b.fileSize = 0
	b.isSkipping = false

	dir, name := splitPath(e.Path)
	c := &change{Node: nodeOf(name, e)}
	parent := b.find(dir)
	if parent != nil && (parent.isOmitted || parent.children[name] != nil && parent.children[name].isOmitted) {
		b.isSkipping = true
		return b.addWeight(1) // so that a source cannot send skipped entries for ever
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
		c.Node = b.link(e.SameAs)
		if c.Inode == 0 {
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
	return b.addWeight(c.weight())
}

// splitPath returns the directory and the last element of path. The name is a copy, so that keeping it does not keep
// the whole path in memory.
func splitPath(path string) (dir, name string) {
	slash := strings.LastIndexByte(path, '/')
	if slash < 0 {
		return ".", path
	}
	return path[:slash], strings.Clone(path[slash+1:])
}

// link returns the node of the earlier file at path, for a hard link to share, or the zero Node if there is no such
// file. The inode number is a hash of the file, so that equal trees get equal numbers.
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
	for len(p) > 0 {
		var complete bool
		p, complete = b.chunker.Take(p, chunkSizes)
		if !complete {
			continue
		}
		if err := b.endChunk(); err != nil {
			return err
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
		return b.addWeight(1) // so that a source cannot send holes for ever
	}
	b.file.Extents = append(b.file.Extents, Extent{Size: size})
	return b.addWeight(extentCost)
}

// grow adds size to the length of the current file, and omits the file if it becomes too long.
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

// endChunk stores the contents that the chunker has collected as the current file's next extent.
func (b *Builder) endChunk() error {
	if len(b.chunker.Chunk) == 0 {
		return nil
	}
	defer b.chunker.Reset()
	ref, err := b.forest.Put(b.chunker.Chunk)
	if err != nil {
		return err
	}
	b.file.Extents = append(b.file.Extents, Extent{int64(len(b.chunker.Chunk)), ref})
	return b.addWeight(extentCost)
}

// Over returns the tree base, which may be the zero Node, with the builder's changes applied.
func (b *Builder) Over(base Node) (Node, error) {
	if err := b.endChunk(); err != nil || b.top == nil {
		return base, err
	}
	b.top.Opaque = false
	return b.merge(".", b.top, base, Node{}, b.Layer)
}

// merge applies the change c to old, the node that the older tree has at path, and returns the result. The node's
// directory is parent. While keepMarks is set, a lower layer may show through, so removals and opaque marks are kept.
func (b *Builder) merge(path string, c *change, old, parent Node, keepMarks bool) (Node, error) {
	node := c.Node
	existed := old.Name != "" || old.Mode != 0
	if b.NoOwners && !node.Removed {
		node.UID, node.GID = parent.UID, parent.GID
		if existed && !old.Removed && old.Mode.Type() == node.Mode.Type() {
			node.UID, node.GID = old.UID, old.GID
			if node.Xattrs == nil {
				node.Xattrs = maps.Clone(old.Xattrs)
				delete(node.Xattrs, "security.capability") // Linux drops this attribute when a file is written
			}
		}
	}
	if !node.Mode.IsDir() {
		return node, nil
	}
	if node.Opaque {
		old = Node{}
	}
	node.Opaque = keepMarks && (node.Opaque || old.Opaque || existed && !old.Mode.IsDir())
	keepMarks = keepMarks && !node.Opaque
	before, err := b.forest.Children(old)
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
		child, err := b.merge(tree.Join(path, name), c.children[name], previous, node, keepMarks)
		if err != nil {
			return node, err
		}
		changed = append(changed, child)
	}
	for {
		merged, err := b.forest.WithChildren(node, overlay(before, changed, keepMarks))
		if b.OnOmit == nil || len(changed) == 0 || !errors.Is(err, provider.ErrLimit) {
			return merged, err
		}
		changed = b.omitHeaviest(path, changed, err)
	}
}

// overlay returns the nodes of before, with those of changed added or put in their places. Both lists are sorted
// by name.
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
