//go:build linux

package disk

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"
)

// fixMetadata gives the files in an image the exact times of those in the layers, and its opaque directories the mark
// that a guest obeys. mkfs keeps only whole seconds, which build tools would take for a change. The image must have no
// checksums.
func fixMetadata(ctx context.Context, image *os.File, layers []string) error {
	e := &ext4{file: image, descriptorSize: 32, visited: map[uint32]bool{}}
	const is64Bit = 0x80
	super := e.read(1024, 1024)
	e.inodesPerGroup = int64(littleEndian.Uint32(super[0x28:]))
	if littleEndian.Uint32(super[0x60:])&is64Bit != 0 {
		e.descriptorSize = int64(littleEndian.Uint16(super[0xfe:]))
	}
	if e.inodesPerGroup == 0 || e.descriptorSize < 32 || littleEndian.Uint16(super[0x58:]) != inodeSize {
		return errLayout
	}
	e.eachEntry(e.read(e.inodeOffset(rootInode), inodeSize), func(name string, number uint32) {
		if i, err := strconv.Atoi(name); err == nil && i >= 0 && i < len(layers) {
			e.copyTimes(ctx, layers[i], number)
			e.trustOpaqueMarks(ctx, number, map[uint32]bool{})
		}
	})
	return errors.Join(e.err, ctx.Err())
}

// copyTimes gives the inode with the given number the modification time of path, and does the same for everything
// below it.
func (e *ext4) copyTimes(ctx context.Context, path string, number uint32) {
	info, err := os.Lstat(path)
	if err != nil || e.visited[number] || ctx.Err() != nil {
		return // a user's directory may have changed since
	}
	e.visited[number] = true
	at := e.inodeOffset(number)
	inode := e.read(at, inodeSize)
	if e.err != nil {
		return
	}
	seconds := info.ModTime().Unix()
	// ext4 keeps the low 32 bits of the seconds in one field, and two more bits below the nanoseconds in another.
	highBits := uint32((seconds - int64(int32(seconds))) >> 32 & 3)
	littleEndian.PutUint32(inode[0x10:], uint32(seconds))
	littleEndian.PutUint32(inode[0x88:], uint32(info.ModTime().Nanosecond())<<2|highBits)
	_, e.err = e.file.WriteAt(inode, at)
	if info.IsDir() {
		e.eachEntry(inode, func(name string, number uint32) { e.copyTimes(ctx, filepath.Join(path, name), number) })
	}
}
