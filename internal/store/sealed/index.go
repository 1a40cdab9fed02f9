// Package sealed stores a memory image so that any part can be read and verified by itself, and so that a later image
// of the same guest stores only what has changed. docs/state.md gives the format.
//
//   - A chunk is a few pages of a file, compressed and then encrypted under a key of its own.
//   - A segment is an object that holds many chunks.
//   - The index lists each file's chunks, with their keys. It is encrypted under the snapshot's key.
//
// A later image shares a chunk by listing it too. So a chunk can be decrypted for exactly as long as some snapshot
// needs it, whatever else its segment holds.
package sealed

import (
	"bytes"
	"encoding/binary"
	"io"
	"sort"

	"filippo.io/age"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
)

// indexName and segmentsName are the two files of a sealed tree. Each extent of the second is a segment.
const (
	indexName    = "index"
	segmentsName = "segments"
)

// An entry is one name in the index. Each directory comes before what it holds.
type entry struct {
	// Part names the tree that the entry belongs to, such as the memory or a disk.
	Part  string `cbor:"1,keyasint"`
	Path  string `cbor:"2,keyasint"`
	IsDir bool   `cbor:"3,keyasint,omitzero"`
	// SameAs is the earlier path of a hard link.
	SameAs string     `cbor:"4,keyasint,omitzero"`
	Chunks chunkTable `cbor:"5,keyasint,omitempty"`
}

// A chunkTable has a record of recordSize bytes for each chunk of a file. Records are decoded as they are needed, so
// that opening a large image takes little longer than opening a small one.
type chunkTable []byte

// A record has the offset at which its chunk ends in 8 bytes; its segment, offset, stored size and checksum in 4 each;
// and its key.
const recordSize = 8 + 4*4 + keySize

func (t chunkTable) count() int { return len(t) / recordSize }

// start returns the offset of chunk i in the file. For the count of chunks, that is the file's size.
func (t chunkTable) start(i int) int64 {
	if i == 0 {
		return 0
	}
	return int64(binary.BigEndian.Uint64(t[(i-1)*recordSize:]))
}

func (t chunkTable) size() int64 { return t.start(t.count()) }

// find returns the number of the chunk that holds an offset, or the count of chunks if none does.
func (t chunkTable) find(offset int64) int {
	return sort.Search(t.count(), func(i int) bool { return t.start(i+1) > offset })
}

func (t chunkTable) at(i int) chunk {
	record := t[i*recordSize:][:recordSize]
	return chunk{
		size:     t.start(i+1) - t.start(i),
		segment:  binary.BigEndian.Uint32(record[8:]),
		offset:   binary.BigEndian.Uint32(record[12:]),
		stored:   binary.BigEndian.Uint32(record[16:]),
		checksum: binary.BigEndian.Uint32(record[20:]),
		key:      [keySize]byte(record[24:]),
	}
}

// with returns the table with c at its end. Holes that follow each other become one.
func (t chunkTable) with(c chunk) chunkTable {
	end := t.size() + c.size
	if last := t.count() - 1; c.isHole() && last >= 0 && t.at(last).isHole() {
		t = t[:last*recordSize]
	}
	t = binary.BigEndian.AppendUint64(t, uint64(end))
	for _, field := range []uint32{c.segment, c.offset, c.stored, c.checksum} {
		t = binary.BigEndian.AppendUint32(t, field)
	}
	return append(t, c.key[:]...)
}

// writeIndex encrypts entries to w.
func writeIndex(w io.Writer, entries []*entry, key *age.X25519Identity) error {
	plain, err := tree.Encoding.Marshal(entries)
	if err != nil {
		return err
	}
	encrypted, err := age.EncryptReader(bytes.NewReader(plain), key.Recipient())
	if err != nil {
		return err
	}
	_, err = io.Copy(w, encrypted)
	return err
}

// readIndex is the reverse of writeIndex.
func readIndex(encrypted *bytes.Buffer, key *age.X25519Identity) (entries []entry, _ error) {
	plain := bytes.NewBuffer(make([]byte, 0, encrypted.Len()+bytes.MinRead))
	decrypted, err := age.Decrypt(encrypted, key)
	if err == nil {
		_, err = plain.ReadFrom(decrypted)
	}
	if err == nil {
		err = tree.Decoding.Unmarshal(plain.Bytes(), &entries)
	}
	if err != nil {
		return nil, objects.Corrupt("the memory's index does not decrypt: %w", err)
	}
	return entries, nil
}
