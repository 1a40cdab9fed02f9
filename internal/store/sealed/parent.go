package sealed

import (
	"bytes"
	"hash/crc32"
	"sync"
)

// A parent is the earlier image whose chunks a new one may share.
type parent struct {
	*Image
	// byChecksum has one chunk for each checksum.
	byChecksum map[uint32]chunk
	// isIntact checks each segment once. Sharing a part of a damaged segment would keep the new image from being
	// exported or pushed.
	isIntact []func() bool
}

// newParent offers the chunks of image, which may be nil. It leaves out the segments of which image needs less than
// half, so that an image takes little more than twice its own size however long its lineage is.
func newParent(image *Image) parent {
	p := parent{Image: image}
	if image == nil {
		return p
	}
	needed := make([]int64, len(image.segments))
	image.eachChunk(func(c chunk) { needed[c.segment] += int64(c.stored) })
	p.byChecksum = map[uint32]chunk{}
	image.eachChunk(func(c chunk) {
		if 2*needed[c.segment] >= image.segments[c.segment].Size {
			p.byChecksum[c.checksum] = c
		}
	})
	for _, segment := range image.segments {
		p.isIntact = append(p.isIntact, sync.OnceValue(func() bool { return image.set.IsIntact(segment.Ref) }))
	}
	return p
}

// eachChunk calls visit for each chunk that lies in a segment.
func (m *Image) eachChunk(visit func(chunk)) {
	for _, e := range m.entries {
		for i := range e.Chunks.count() {
			if c := e.Chunks.at(i); !c.isHole() && int(c.segment) < len(m.segments) {
				visit(c)
			}
		}
	}
}

// match returns a chunk with which data starts. It is tried at every page, since an engine leaves out the pages that a
// guest does not use, and so one new page moves all that follow.
func (p parent) match(data []byte, s *scratch) (_ chunk, found bool) {
	if len(p.byChecksum) == 0 {
		return chunk{}, false
	}
	var checksum uint32
	for size := 0; size < min(len(data), chunkSize); {
		page := data[size:min(size+pageSize, len(data))]
		checksum = crc32.Update(checksum, crc32.IEEETable, page)
		size += len(page)
		c := p.byChecksum[checksum]
		if c.size != int64(size) || !p.isIntact[c.segment]() {
			continue
		}
		if plain := s.plain[:size]; p.readPart(plain, c, 0, s) == nil && bytes.Equal(plain, data[:size]) {
			return c, true
		}
	}
	return chunk{}, false
}
