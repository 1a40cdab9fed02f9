//go:build linux

package disk

import (
	"encoding/binary"
	"errors"
	"os"

	"github.com/sandbox/sandbox/internal/store/tree"
)

// These describe the images that a Packer has mkfs make.
const (
	blockSize = 4096
	inodeSize = 256
	rootInode = 2

	// maxExtentDepth and maxDirBlocks bound the work on one directory, whatever the image holds.
	maxExtentDepth = 5
	maxDirBlocks   = 1 << 18
)

var errLayout = errors.New("mkfs made a filesystem of an unknown layout")

var littleEndian = binary.LittleEndian

// An ext4 reads and edits an unmounted image. It knows only as much of the format as it takes to find each inode.
type ext4 struct {
	file                           *os.File
	inodesPerGroup, descriptorSize int64
	// visited has the inodes that copyTimes has handled.
	visited map[uint32]bool
	// err is the first failure. After one, the methods stop early.
	err error
}

// read returns size bytes at offset in the image. After a failure the bytes are zeros, and e.err is set.
func (e *ext4) read(offset, size int64) []byte {
	buf := make([]byte, size)
	_, err := e.file.ReadAt(buf, offset)
	if e.err == nil {
		e.err = err
	}
	return buf
}

// inodeOffset returns the offset in the image of the inode with the given number.
func (e *ext4) inodeOffset(number uint32) int64 {
	group := int64(number-1) / e.inodesPerGroup
	index := int64(number-1) % e.inodesPerGroup
	descriptor := e.read(blockSize+group*e.descriptorSize, 32)
	return int64(littleEndian.Uint32(descriptor[8:]))*blockSize + index*inodeSize
}

// eachEntry calls visit with the name and inode number of each entry of a directory, given its inode.
func (e *ext4) eachEntry(dir []byte, visit func(name string, number uint32)) {
	budget := maxDirBlocks
	e.eachBlock(dir[0x28:0x64], maxExtentDepth, &budget, func(block []byte) {
		for len(block) >= 8 {
			number := littleEndian.Uint32(block)
			size := int(littleEndian.Uint16(block[4:]))
			nameSize := int(block[6])
			if size < 8+nameSize || size > len(block) {
				e.err = errLayout
				return
			}
			if name := string(block[8 : 8+nameSize]); number != 0 && tree.ValidName(name) {
				visit(name, number)
			}
			block = block[size:]
		}
	})
}

// eachBlock calls visit with each data block under a node of a tree of extents. It takes each block that it reads from
// budget.
func (e *ext4) eachBlock(node []byte, depthLeft int, budget *int, visit func([]byte)) {
	const magic, entrySize = 0xf30a, 12
	count := int(littleEndian.Uint16(node[2:]))
	isLeaf := littleEndian.Uint16(node[6:]) == 0
	if littleEndian.Uint16(node) != magic || entrySize*(1+count) > len(node) || depthLeft == 0 {
		e.err = errLayout
	}
	next := func(block uint32) []byte {
		*budget--
		if *budget < 0 {
			e.err = errLayout
		}
		return e.read(int64(block)*blockSize, blockSize)
	}
	for i := 1; i <= count && e.err == nil; i++ {
		entry := node[i*entrySize:]
		if !isLeaf {
			e.eachBlock(next(littleEndian.Uint32(entry[4:])), depthLeft-1, budget, visit)
			continue
		}
		for n := uint32(0); n < uint32(littleEndian.Uint16(entry[4:])) && e.err == nil; n++ {
			visit(next(littleEndian.Uint32(entry[8:]) + n))
		}
	}
}
