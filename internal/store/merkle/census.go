package merkle

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A TooLargeError reports a tree that exceeds [Limits.Bytes].
type TooLargeError struct {
	// Limit is the limit in bytes. The tree exceeds it by at least Excess.
	Limit, Excess int64
}

func (e *TooLargeError) Error() string {
	return fmt.Sprintf("%v: a snapshot may hold %d MiB", provider.ErrLimit, e.Limit>>20)
}

func (e *TooLargeError) Unwrap() error { return provider.ErrLimit }

// ErrTooManyNames reports that a tree, or the changes in a save, have too many names, or too many bytes of paths and
// attributes.
var ErrTooManyNames = fmt.Errorf("%w: too many names", provider.ErrLimit)

// maxRemembered bounds the memory, in bytes, of the files that a Census remembers.
const maxRemembered = 32 << 20

// A Census is a [provider.TreeWriter] that stores nothing. It measures a tree that exceeds the limits, and finds the
// files or the directory to leave out so that the rest would fit. The zero value is ready for use.
type Census struct {
	// Size estimates what all the entries count towards [Limits.Bytes].
	Size int64

	// current is the path of the file that is being written.
	current string
	// sizes has the largest files by path, and remembered is the memory in bytes that sizes takes.
	sizes      map[string]*fileSize
	remembered int
	// open holds the directories from the top down to the directory of the last entry.
	open []dirWeight
}

// A fileSize is the bytes in a file, and the number of further hard links to the file.
type fileSize struct{ bytes, links int64 }

// total counts the contents once for each name, as [Totals] does.
func (s fileSize) total() int64 { return s.bytes * (1 + s.links) }

// A dirWeight is a directory with the weight of all the names below it.
type dirWeight struct {
	path   string
	weight int64
	// heaviest is the weight of the heaviest subdirectory. The directory mostCrowded has most of that weight, and is
	// that subdirectory or lies below it.
	heaviest    int64
	mostCrowded string
}

// Entry implements [provider.TreeWriter].
func (c *Census) Entry(e provider.Entry) error {
	weight := nodeOf(e.Path, e).weight()
	c.Size += entryCost + weight
	c.current = e.Path
	if first := c.sizes[e.SameAs]; first != nil {
		first.links++
		c.Size += first.bytes
	}
	for len(c.open) > 1 && !tree.Within(c.open[len(c.open)-1].path, e.Path) {
		c.closeDir()
	}
	if len(c.open) == 0 || e.Mode.IsDir() && len(c.open) <= tree.MaxDepth {
		c.open = append(c.open, dirWeight{path: e.Path})
	}
	c.open[len(c.open)-1].weight += weight
	return nil
}

// closeDir adds the weight of the innermost open directory to its parent.
func (c *Census) closeDir() {
	dir := c.open[len(c.open)-1]
	c.open = c.open[:len(c.open)-1]
	parent := &c.open[len(c.open)-1]
	parent.weight += dir.weight
	if dir.weight <= parent.heaviest {
		return
	}
	parent.heaviest = dir.weight
	parent.mostCrowded = dir.path
	if dir.heaviest > dir.weight/2 {
		parent.mostCrowded = dir.mostCrowded
	}
}

// Data implements [provider.TreeWriter].
func (c *Census) Data(p []byte) error {
	if c.current == "" {
		return errMisplaced
	}
	if c.sizes[c.current] == nil {
		c.remember(c.current)
	}
	c.sizes[c.current].bytes += int64(len(p))
	c.Size += int64(len(p))
	return nil
}

// remember adds path to c.sizes. If there is no room, remember first forgets the smaller half of the files.
func (c *Census) remember(path string) {
	if c.sizes == nil {
		c.sizes = map[string]*fileSize{}
	}
	if c.remembered > maxRemembered {
		for _, small := range c.bySize()[len(c.sizes)/2:] {
			delete(c.sizes, small)
			c.remembered -= nodeCost + len(small)
		}
	}
	c.sizes[path] = new(fileSize)
	c.remembered += nodeCost + len(path)
}

// Hole implements [provider.TreeWriter].
func (*Census) Hole(int64) error { return nil }

// bySize lists the remembered files, largest first.
func (c *Census) bySize() (paths []string) {
	for path := range c.sizes {
		paths = append(paths, path)
	}
	slices.SortFunc(paths, func(a, b string) int {
		return cmp.Or(cmp.Compare(c.sizes[b].total(), c.sizes[a].total()), strings.Compare(a, b))
	})
	return paths
}

// Largest returns the fewest files that together count for at least the given bytes, largest first. It returns nil
// if all the remembered files count for less.
func (c *Census) Largest(bytes int64) (paths []string) {
	for _, path := range c.bySize() {
		if bytes <= 0 {
			break
		}
		paths = append(paths, path)
		bytes -= c.sizes[path].total() + entryCost + nodeCost
	}
	if bytes > 0 {
		return nil
	}
	return paths
}

// MostCrowded finds the heaviest subdirectory of the top, and returns its weight. The path is that of the deepest
// directory in it that still has most of its parent's weight. The path is empty if the top has no subdirectory.
// No entry may be written after the call.
func (c *Census) MostCrowded() (path string, weight int64) {
	for len(c.open) > 1 {
		c.closeDir()
	}
	if len(c.open) == 0 {
		return "", 0
	}
	return c.open[0].mostCrowded, c.open[0].heaviest
}
