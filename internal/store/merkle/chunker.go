package merkle

import (
	"crypto/sha256"
	"encoding/binary"
)

// Files are cut where their contents say, so that an insertion moves few cuts.
// Chunks average about 768 KiB.
const (
	minChunk = 256 << 10
	maxChunk = 4 << 20
	cutMask  = (1<<19 - 1) << 45
)

var gear = func() (table [256]uint64) {
	for i := range table {
		sum := sha256.Sum256([]byte{byte(i)})
		table[i] = binary.BigEndian.Uint64(sum[:])
	}
	return table
}()

type chunker struct {
	chunk []byte
	hash  uint64
}

// take adds to the chunk, and reports whether that is complete.
func (c *chunker) take(p []byte) (rest []byte, complete bool) {
	limit := min(len(p), maxChunk-len(c.chunk))
	n, hash := min(limit, max(0, minChunk-len(c.chunk))), c.hash
	for ; n < limit && !complete; n++ {
		hash = hash<<1 + gear[p[n]]
		complete = hash&cutMask == 0
	}
	c.chunk, c.hash = append(c.chunk, p[:n]...), hash
	return p[n:], complete || len(c.chunk) == maxChunk
}

func (c *chunker) reset() { c.chunk, c.hash = c.chunk[:0], 0 }
