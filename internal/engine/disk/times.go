//go:build linux

package disk

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"strconv"

	"github.com/sandbox/sandbox/internal/store/tree"
)

// mkfs keeps only whole seconds, and build tools would take that for a change. So
// this reads as much of ext4 as it takes to find each inode, and writes the rest.
const (
	blockSize = 4096
	inodeSize = 256
	rootInode = 2

	maxExtentDepth = 5
	maxDirBlocks   = 1 << 18
)

var errLayout = errors.New("mkfs made a filesystem of an unknown layout")

var le = binary.LittleEndian

type ext4 struct {
	file                           *os.File
	inodesPerGroup, descriptorSize int64
	visited                        map[uint32]bool
	err                            error // the first
}

func (e *ext4) read(offset, size int64) []byte {
	buf := make([]byte, size)
	if _, err := e.file.ReadAt(buf, offset); e.err == nil {
		e.err = err
	}
	return buf
}

// amend gives the files in an image the exact times of those in the layers, and its opaque
// directories the mark that a guest obeys. The image must have no checksums.
func amend(ctx context.Context, image *os.File, layers []string) error {
	e := &ext4{file: image, descriptorSize: 32, visited: map[uint32]bool{}}
	const is64Bit = 0x80
	super := e.read(1024, 1024)
	if e.inodesPerGroup = int64(le.Uint32(super[0x28:])); le.Uint32(super[0x60:])&is64Bit != 0 {
		e.descriptorSize = int64(le.Uint16(super[0xfe:]))
	}
	if e.inodesPerGroup == 0 || e.descriptorSize < 32 || le.Uint16(super[0x58:]) != inodeSize {
		return errLayout
	}
	e.eachEntry(e.read(e.locate(rootInode), inodeSize), func(name string, number uint32) {
		if i, err := strconv.Atoi(name); err == nil && i >= 0 && i < len(layers) {
			e.copyTimes(ctx, layers[i], number)
			e.trustOpaqueMarks(ctx, number, map[uint32]bool{})
		}
	})
	return errors.Join(e.err, ctx.Err())
}

func (e *ext4) locate(number uint32) int64 {
	group, index := int64(number-1)/e.inodesPerGroup, int64(number-1)%e.inodesPerGroup
	descriptor := e.read(blockSize+group*e.descriptorSize, 32)
	return int64(le.Uint32(descriptor[8:]))*blockSize + index*inodeSize
}

func (e *ext4) copyTimes(ctx context.Context, path string, number uint32) {
	info, err := os.Lstat(path)
	if err != nil || e.visited[number] || ctx.Err() != nil {
		return // a user's directory may have changed since
	}
	e.visited[number] = true
	at := e.locate(number)
	inode := e.read(at, inodeSize)
	if e.err != nil {
		return
	}
	seconds := info.ModTime().Unix()
	le.PutUint32(inode[0x10:], uint32(seconds))
	le.PutUint32(inode[0x88:], uint32(info.ModTime().Nanosecond())<<2|uint32((seconds-int64(int32(seconds)))>>32&3))
	if _, e.err = e.file.WriteAt(inode, at); info.IsDir() {
		e.eachEntry(inode, func(name string, number uint32) { e.copyTimes(ctx, filepath.Join(path, name), number) })
	}
}

func (e *ext4) eachEntry(dir []byte, visit func(name string, number uint32)) {
	budget := maxDirBlocks
	e.eachBlock(dir[0x28:0x64], maxExtentDepth, &budget, func(block []byte) {
		for len(block) >= 8 {
			number, size, nameSize := le.Uint32(block), int(le.Uint16(block[4:])), int(block[6])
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

// eachBlock walks a tree of extents.
func (e *ext4) eachBlock(node []byte, depthLeft int, budget *int, visit func([]byte)) {
	const magic, entrySize = 0xf30a, 12
	count, isLeaf := int(le.Uint16(node[2:])), le.Uint16(node[6:]) == 0
	if le.Uint16(node) != magic || entrySize*(1+count) > len(node) || depthLeft == 0 {
		e.err = errLayout
	}
	next := func(block uint32) []byte {
		if *budget--; *budget < 0 {
			e.err = errLayout
		}
		return e.read(int64(block)*blockSize, blockSize)
	}
	for i := 1; i <= count && e.err == nil; i++ {
		entry := node[i*entrySize:]
		if !isLeaf {
			e.eachBlock(next(le.Uint32(entry[4:])), depthLeft-1, budget, visit)
			continue
		}
		for n := uint32(0); n < uint32(le.Uint16(entry[4:])) && e.err == nil; n++ {
			visit(next(le.Uint32(entry[8:]) + n))
		}
	}
}
