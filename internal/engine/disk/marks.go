//go:build linux

package disk

import (
	"bytes"
	"cmp"
	"context"
	"slices"
)

// A guest's overlays obey trusted.overlay.opaque, but mkfs runs in a user namespace, where it can
// read only user.overlay.opaque. ext4 stores an attribute's namespace as a number beside the rest of
// its name, so this file changes that number in the image.
const (
	userNamespace    = 1
	trustedNamespace = 4
	opaqueName       = "overlay.opaque"

	xattrMagic = 0xea020000
	// An attribute's entry is the length of its name, its namespace, 14 more bytes, and the name.
	xattrNameOffset = 16
)

// trustOpaqueMarks converts the mark on the directory with the given inode number, and on all below it.
func (e *ext4) trustOpaqueMarks(ctx context.Context, number uint32, visited map[uint32]bool) {
	const typeBits, directory = 0xf000, 0x4000
	const fixedPart, blockHeader = 128, 32
	at := e.inodeOffset(number)
	inode := e.read(at, inodeSize)
	if e.err != nil || ctx.Err() != nil || visited[number] || littleEndian.Uint16(inode)&typeBits != directory {
		return
	}
	visited[number] = true

	// Attributes follow the inode's fields. Those that do not fit there have a block.
	start := fixedPart + int64(littleEndian.Uint16(inode[fixedPart:]))
	if start+4 <= inodeSize && littleEndian.Uint32(inode[start:]) == xattrMagic {
		e.trustMarkInList(at+start+4, inodeSize-start-4)
	}
	if block := int64(littleEndian.Uint32(inode[0x68:])); block != 0 {
		e.trustMarkInList(block*blockSize+blockHeader, blockSize-blockHeader)
	}
	e.eachEntry(inode, func(_ string, child uint32) { e.trustOpaqueMarks(ctx, child, visited) })
}

// trustMarkInList converts the mark, if it is in the list of attributes' entries at offset in the image.
func (e *ext4) trustMarkInList(offset, size int64) {
	var entries [][]byte
	hasMark := false
	for rest := e.read(offset, size); len(rest) >= 4 && littleEndian.Uint32(rest) != 0; {
		nameEnd := xattrNameOffset + int(rest[0])
		entrySize := (nameEnd + 3) &^ 3
		if entrySize > len(rest) {
			e.err = errLayout
			return
		}
		entry := rest[:entrySize]
		if entry[1] == userNamespace && string(entry[xattrNameOffset:nameEnd]) == opaqueName {
			entry[1] = trustedNamespace
			hasMark = true
		}
		entries = append(entries, entry)
		rest = rest[entrySize:]
	}
	if !hasMark || e.err != nil {
		return
	}
	// The kernel searches a block in this order, and stops early.
	slices.SortFunc(entries, func(a, b []byte) int {
		byName := bytes.Compare(a[xattrNameOffset:], b[xattrNameOffset:])
		return cmp.Or(cmp.Compare(a[1], b[1]), cmp.Compare(a[0], b[0]), byName)
	})
	_, e.err = e.file.WriteAt(slices.Concat(entries...), offset)
}
