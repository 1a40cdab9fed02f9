package merkle

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

var (
	errFileTooLarge  = fmt.Errorf("%w: a file may have %d TiB, with its holes", provider.ErrLimit, maxFileSize>>40)
	errLinkToOmitted = fmt.Errorf("%w: the name is a hard link to a file that is left out", provider.ErrLimit)
)

// reasonToOmit returns why no tree can hold the entry e, whose node is n, or nil if a tree can.
func (b *Builder) reasonToOmit(e provider.Entry, n Node) error {
	if e.Omitted != nil {
		return e.Omitted
	}
	if strings.Count(e.Path, "/") > tree.MaxDepth {
		return tree.ErrTooDeep
	}
	if e.SameAs != "" {
		if first := b.find(e.SameAs); first != nil && first.isOmitted {
			return errLinkToOmitted
		}
	}
	return checkSizes(n)
}

// omit leaves out path, which may be the file that is being written. Without OnOmit it returns cause instead.
func (b *Builder) omit(path string, cause error) error {
	if b.OnOmit == nil || path == "." {
		return cause
	}
	dir, name := splitPath(path)
	parent := b.find(dir)
	if parent == nil || !parent.Mode.IsDir() {
		return errMisplaced
	}
	if parent.children == nil {
		parent.children = map[string]*change{}
	}
	parent.children[name] = &change{isOmitted: true}
	b.chunker.Reset()
	b.file = nil
	b.isSkipping = true
	b.OnOmit(path, cause)
	return b.addWeight(nodeCost + int64(len(name)))
}

// omitHeaviest is for a directory whose list is too large to store. It omits about a quarter of the weight of
// changed, and returns the rest. It omits subdirectories last, since each stands for many files.
func (b *Builder) omitHeaviest(dir string, changed []Node, cause error) (rest []Node) {
	var total int64
	for _, n := range changed {
		total += n.weight()
	}
	slices.SortStableFunc(changed, func(x, y Node) int {
		return cmp.Or(cmp.Compare(x.Below.Entries, y.Below.Entries), cmp.Compare(y.weight(), x.weight()))
	})
	for omitted := int64(0); omitted <= total/4; changed = changed[1:] {
		omitted += changed[0].weight()
		b.OnOmit(tree.Join(dir, changed[0].Name), cause)
	}
	slices.SortFunc(changed, func(x, y Node) int { return strings.Compare(x.Name, y.Name) })
	return changed
}
