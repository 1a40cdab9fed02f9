package merkle

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A TooLargeError is a tree past [Limits.Bytes].
type TooLargeError struct {
	// Excess is by how much it is known to be past Limit.
	Limit, Excess int64
}

func (e *TooLargeError) Error() string {
	return fmt.Sprintf("%v: a snapshot may hold %d MiB", provider.ErrLimit, e.Limit>>20)
}

func (e *TooLargeError) Unwrap() error { return provider.ErrLimit }

// ErrTooManyNames is a tree, or the changes in a save, with too many names or with paths and attributes too long.
var ErrTooManyNames = fmt.Errorf("%w: too many names", provider.ErrLimit)

// maxRemembered bounds the memory, in bytes, of the files that a Census remembers.
const maxRemembered = 32 << 20

// A Census is a [provider.TreeWriter] that stores nothing, and finds the paths without which a tree would fit.
type Census struct {
	// Size is about what all the entries count towards [Limits.Bytes].
	Size int64

	// current is the path of the file that is being written.
	current string
	// sizes has the largest files, whose paths take remembered bytes.
	sizes      map[string]*fileSize
	remembered int
	// open holds the directories from the top down to that of the last entry.
	open []crowd
}

type fileSize struct{ bytes, links int64 }

// total counts the contents once for each name, as [Totals] does.
func (s fileSize) total() int64 { return s.bytes * (1 + s.links) }

// A crowd is a directory with the weight of all the names in it.
type crowd struct {
	path   string
	weight int64
	// heaviest is the weight of its heaviest subdirectory, and culprit is what to leave out to be rid of that.
	heaviest int64
	culprit  string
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
		c.open = append(c.open, crowd{path: e.Path})
	}
	c.open[len(c.open)-1].weight += weight
	return nil
}

// closeDir adds the innermost open directory to its parent.
func (c *Census) closeDir() {
	dir := c.open[len(c.open)-1]
	c.open = c.open[:len(c.open)-1]
	parent := &c.open[len(c.open)-1]
	parent.weight += dir.weight
	if dir.weight <= parent.heaviest {
		return
	}
	parent.heaviest, parent.culprit = dir.weight, dir.path
	if dir.heaviest > dir.weight/2 {
		parent.culprit = dir.culprit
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

// remember first forgets the smaller half of the files, if there is no room for another.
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

// Largest returns the fewest files that hold so many bytes together, or nil if all that it remembers hold less.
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

// MostCrowded returns the smallest directory that has most of the names of the top's heaviest subdirectory, and that
// subdirectory's weight. The path is empty if the top has no subdirectory. No entry may follow the call.
func (c *Census) MostCrowded() (path string, weight int64) {
	for len(c.open) > 1 {
		c.closeDir()
	}
	if len(c.open) == 0 {
		return "", 0
	}
	return c.open[0].culprit, c.open[0].heaviest
}
