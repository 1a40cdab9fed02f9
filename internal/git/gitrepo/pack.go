package gitrepo

import (
	"compress/zlib"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sort"

	"github.com/sandbox/sandbox/provider"
)

// The types of a pack's entries that are deltas against another entry.
const (
	offsetDelta = 6
	idDelta     = 7
)

const (
	packIndexMagic = "\xfftOc\x00\x00\x00\x02"
	// packIndexIDs is where the ids start: after the magic, and a running count for each first byte.
	packIndexIDs = int64(len(packIndexMagic) + 256*4)
	// maxDeltas is the longest chain that git makes.
	maxDeltas = 4095
)

var packedKinds = map[byte]string{1: "commit", 2: "tree", 3: "blob", 4: "tag"}

// A pack is a file of many objects, with its index of version 2.
type pack struct{ index, data File }

// field returns size bytes of the index. They are zero past its end.
func (p pack) field(at int64, size int) []byte {
	data := make([]byte, size)
	_, _ = p.index.ReadAt(data, at) // an index that is cut short finds nothing, or something damaged
	return data
}

func (p pack) number(at int64) int64 { return int64(binary.BigEndian.Uint32(p.field(at, 4))) }

// find returns where an object starts in p.data.
func (p pack) find(id string) (offset int64, found bool) {
	if string(p.field(0, len(packIndexMagic))) != packIndexMagic {
		return 0, false
	}
	count, idSize := p.number(packIndexIDs-4), int64(len(id))
	idAt := func(i int) string { return string(p.field(packIndexIDs+int64(i)*idSize, len(id))) }
	i := sort.Search(int(count), func(i int) bool { return idAt(i) >= id })
	if int64(i) == count || idAt(i) != id {
		return 0, false
	}
	offsets := packIndexIDs + count*(idSize+4) // past the ids and their checksums
	offset = p.number(offsets + 4*int64(i))
	if offset > math.MaxInt32 { // the top bit makes it an index into a table of longer offsets
		offset = int64(binary.BigEndian.Uint64(p.field(offsets+4*count+8*(offset&math.MaxInt32), 8)))
	}
	return offset, offset > 0
}

// findPacked tries first the pack of its last find, since most objects are in one pack and each try is charged.
func (o *Objects) findPacked(id string) (pack, int64, error) {
	for i, p := range o.packs {
		if err := o.charge(costOfObject); err != nil {
			return pack{}, 0, err
		}
		if offset, found := p.find(id); found {
			o.packs[0], o.packs[i] = p, o.packs[0]
			return p, offset, nil
		}
	}
	return pack{}, 0, errMissing
}

// readPacked follows an object's deltas down to a whole object, and then applies them.
func (o *Objects) readPacked(ctx context.Context, id string) (kind string, contents []byte, _ error) {
	p, offset, err := o.findPacked(id)
	if err != nil {
		return "", nil, err
	}
	var deltas [][]byte
	for held := 0; ; held += len(contents) {
		if len(deltas) > maxDeltas || held > MaxObject {
			return "", nil, fmt.Errorf("%w: the object's chain of deltas is too long", provider.ErrLimit)
		}
		if kind, contents, offset, err = o.readEntry(p, offset); err != nil || ctx.Err() != nil {
			return "", nil, errors.Join(err, ctx.Err())
		}
		if kind != "" {
			break
		}
		deltas = append(deltas, contents)
	}
	for _, delta := range slices.Backward(deltas) {
		if contents, err = o.applyDelta(contents, delta); err != nil {
			return "", nil, err
		}
	}
	return kind, contents, nil
}

// readEntry reads the entry at an offset. A delta has no kind, and base is then the offset of the entry that it
// changes.
func (o *Objects) readEntry(p pack, offset int64) (kind string, contents []byte, base int64, _ error) {
	r := o.readerAt(p.data, offset)
	header, err := binary.ReadUvarint(r) // bits 4 to 6 are the type, and the others the size
	if err != nil {
		return "", nil, 0, errDamaged
	}
	entryType, size := byte(header>>4&7), header>>7<<4|header&15
	switch kind = packedKinds[entryType]; entryType {
	case offsetDelta:
		start, _ := r.Peek(8) // a short one shows in c
		c := cursor{rest: string(start)}
		base = offset - int64(c.varint())
		_, _ = r.Discard(len(start) - len(c.rest)) // those bytes are buffered
	case idDelta:
		id := make([]byte, o.format.size())
		if _, err := io.ReadFull(r, id); err == nil {
			base, _ = p.find(string(id)) // a stored pack has the bases of its deltas
		}
	}
	plain, err := zlib.NewReader(r)
	if err != nil || kind == "" && base <= 0 {
		return "", nil, 0, errDamaged
	}
	contents, err = o.readExactly(plain, size)
	return kind, contents, base, err
}

// applyDelta builds an object from instructions that each copy a part of base, or insert bytes.
func (o *Objects) applyDelta(base, delta []byte) ([]byte, error) {
	var sizes [2]uint64 // of base, and of the result
	for i := range sizes {
		var n int
		if sizes[i], n = binary.Uvarint(delta); n <= 0 {
			return nil, errDamaged
		}
		delta = delta[n:]
	}
	if err := o.charge(sizes[1]); err != nil {
		return nil, err
	}
	result := make([]byte, 0, sizes[1])
	for c := (cursor{rest: string(delta)}); c.rest != ""; {
		part, ok := nextPart(&c, base)
		if !ok || len(part) > cap(result)-len(result) {
			return nil, errDamaged
		}
		result = append(result, part...)
	}
	if uint64(len(base)) != sizes[0] || uint64(len(result)) != sizes[1] {
		return nil, errDamaged
	}
	return result, nil
}

// nextPart reads one instruction of a delta, and returns the bytes that it stands for.
func nextPart(c *cursor, base []byte) (part []byte, ok bool) {
	op := c.number(1)
	if op < 0x80 {
		part = []byte(c.take(int(op)))
		return part, op > 0 && !c.short
	}
	var fields uint64 // four bytes of offset, and three of length; op has a bit for each that is given
	for i := range 7 {
		if op&(1<<i) != 0 {
			fields |= c.number(1) << (8 * i)
		}
	}
	start, length := fields&math.MaxUint32, fields>>32
	if length == 0 {
		length = 1 << 16
	}
	if c.short || start+length > uint64(len(base)) {
		return nil, false
	}
	return base[start : start+length], true
}
