package merkle

import (
	"cmp"
	"fmt"
	"slices"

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

// maxLargest bounds the files that a Census remembers.
const maxLargest = 1 << 16

// A Census is a [provider.TreeWriter] that stores nothing, and finds the files without which a tree would fit.
type Census struct {
	// Size is about what all the entries count towards [Limits.Bytes].
	Size int64
	// largest ends with the file that is being written.
	largest []sizedFile
}

type sizedFile struct {
	path string
	size int64
}

// Entry implements [provider.TreeWriter].
func (c *Census) Entry(e provider.Entry) error {
	c.Size += entryCost + nodeCost + int64(len(e.Path))
	if len(c.largest) == 2*maxLargest {
		c.sort()
		c.largest = c.largest[:maxLargest]
	}
	c.largest = append(c.largest, sizedFile{path: e.Path})
	return nil
}

// Data implements [provider.TreeWriter].
func (c *Census) Data(p []byte) error {
	if len(c.largest) == 0 {
		return errMisplaced
	}
	c.Size += int64(len(p))
	c.largest[len(c.largest)-1].size += int64(len(p))
	return nil
}

// Hole implements [provider.TreeWriter].
func (*Census) Hole(int64) error { return nil }

func (c *Census) sort() {
	slices.SortStableFunc(c.largest, func(a, b sizedFile) int { return cmp.Compare(b.size, a.size) })
}

// Largest returns the fewest files that hold so many bytes together, or nil if all that it remembers hold less.
func (c *Census) Largest(bytes int64) (paths []string) {
	c.sort()
	for _, file := range c.largest {
		if bytes <= 0 || file.size == 0 {
			break
		}
		paths = append(paths, file.path)
		bytes -= file.size + entryCost + nodeCost
	}
	if bytes > 0 {
		return nil
	}
	return paths
}
