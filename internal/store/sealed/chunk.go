package sealed

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"hash/crc32"
	"slices"

	"github.com/klauspost/compress/s2"

	"github.com/sandbox/sandbox/internal/store/objects"
)

const (
	pageSize = 4 << 10
	// chunkSize is the most that a chunk holds, and so the most that a changed page costs a later image.
	chunkSize = 4 * pageSize
	keySize   = 32
	tagSize   = 16
)

// nonce can be fixed, since each key encrypts one chunk.
var nonce = make([]byte, 12)

// A chunk describes a part of a file.
type chunk struct {
	size int64
	// segment, offset and stored say where the encrypted bytes are. stored is zero for a hole.
	segment, offset, stored uint32
	// checksum is the CRC-32 of the plain bytes. It only suggests which chunk a later image may share.
	checksum uint32
	key      [keySize]byte
}

func (c chunk) isHole() bool { return c.stored == 0 }

func (c chunk) cipher() cipher.AEAD {
	block, _ := aes.NewCipher(c.key[:]) // the key's size is valid
	aead, _ := cipher.NewGCM(block)     // and so is the block's
	return aead
}

// A scratch has the buffers in which one goroutine seals or opens a chunk.
type scratch struct {
	// stored has room for what compression makes of bytes that do not compress.
	stored [2 * chunkSize]byte
	plain  [chunkSize]byte
}

// seal appends plain to segment, encrypted under a new key. The chunk that it returns lacks the segment's number.
func (s *scratch) seal(segment, plain []byte) ([]byte, chunk) {
	c := chunk{size: int64(len(plain)), offset: uint32(len(segment)), checksum: crc32.ChecksumIEEE(plain)}
	rand.Read(c.key[:])
	if compressed := s2.Encode(s.stored[:], plain); len(compressed) < len(plain) {
		plain = compressed
	}
	c.stored = uint32(len(plain) + tagSize)
	return c.cipher().Seal(slices.Grow(segment, int(c.stored)), nonce, plain, nil), c
}

var errDamaged = objects.Corrupt("a part of the memory does not decrypt")

// open decrypts stored, which it overwrites, into plain, which has the chunk's size.
func (c chunk) open(plain, stored []byte) error {
	isCompressed := len(stored)-tagSize < len(plain)
	into := plain
	if isCompressed {
		into = stored
	}
	decrypted, err := c.cipher().Open(into[:0], nonce, stored, nil)
	if err != nil {
		return errDamaged
	}
	if !isCompressed {
		return nil
	}
	if size, err := s2.DecodedLen(decrypted); err != nil || size != len(plain) {
		return errDamaged
	}
	if _, err := s2.Decode(plain, decrypted); err != nil {
		return errDamaged
	}
	return nil
}
