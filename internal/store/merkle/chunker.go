package merkle

import (
	"crypto/sha256"
	"encoding/binary"
)

// A file is cut into chunks wherever a rolling hash of its contents has no bit of cutMask set, so that an insertion
// changes only the chunks around it. Chunks average about 768 KiB.
const (
	minChunk = 256 << 10
	maxChunk = 4 << 20
	cutMask  = (1<<19 - 1) << 45
)

// gear gives each byte value a fixed pseudo-random number for the rolling hash.
var gear = func() (table [256]uint64) {
	for i := range table {
		sum := sha256.Sum256([]byte{byte(i)})
		table[i] = binary.BigEndian.Uint64(sum[:])
	}
	return table
}()

// A chunker collects a file's contents until the next cut.
type chunker struct {
	chunk []byte
	hash  uint64
}

// take appends bytes of p to the chunk, up to the next cut. It returns the rest of p, and whether it reached a cut.
func (c *chunker) take(p []byte) (rest []byte, complete bool) {
	limit := min(len(p), maxChunk-len(c.chunk))
	n := min(limit, max(0, minChunk-len(c.chunk))) // no cut comes before minChunk, so those bytes are not hashed
	hash := c.hash
	for ; n < limit && !complete; n++ {
		hash = hash<<1 + gear[p[n]]
		complete = hash&cutMask == 0
	}
	c.chunk = append(c.chunk, p[:n]...)
	c.hash = hash
	return p[n:], complete || len(c.chunk) == maxChunk
}

// reset starts the next chunk in the same buffer.
func (c *chunker) reset() {
	c.chunk = c.chunk[:0]
	c.hash = 0
}
