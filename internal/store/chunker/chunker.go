// Package chunker cuts a byte stream wherever a rolling hash of its contents says so. An insertion then changes only
// the chunks around it.
package chunker

import (
	"crypto/sha256"
	"encoding/binary"
)

// Sizes say where a stream is cut.
type Sizes struct {
	Min, Max int
	// Bits is how many of the hash's highest bits are zero at a cut. So a chunk averages Min plus 1<<Bits bytes.
	Bits int
}

// gear gives each byte value a fixed pseudo-random number for the rolling hash.
var gear = func() (table [256]uint64) {
	for i := range table {
		sum := sha256.Sum256([]byte{byte(i)})
		table[i] = binary.BigEndian.Uint64(sum[:])
	}
	return table
}()

// A Chunker collects a stream's bytes until the next cut. The zero value is at the start of a chunk.
type Chunker struct {
	Chunk []byte
	hash  uint64
}

// Take appends bytes of p to the chunk, up to the next cut. It returns the rest of p, and whether it reached a cut.
func (c *Chunker) Take(p []byte, sizes Sizes) (rest []byte, complete bool) {
	limit := min(len(p), sizes.Max-len(c.Chunk))
	n := min(limit, max(0, sizes.Min-len(c.Chunk))) // no cut comes before Min, so those bytes are not hashed
	mask := ^uint64(0) << (64 - sizes.Bits)
	hash := c.hash
	for ; n < limit && !complete; n++ {
		hash = hash<<1 + gear[p[n]]
		complete = hash&mask == 0
	}
	c.Chunk = append(c.Chunk, p[:n]...)
	c.hash = hash
	return p[n:], complete || len(c.Chunk) == sizes.Max
}

// Reset starts the next chunk in the same buffer.
func (c *Chunker) Reset() {
	c.Chunk = c.Chunk[:0]
	c.hash = 0
}
