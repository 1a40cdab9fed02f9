package merkle

import (
	"context"
	"fmt"
	"io"
	"sort"

	"github.com/sandbox/sandbox/provider"
)

const (
	// maxCached bounds the bytes of the chunks that an Opener keeps in memory.
	maxCached = 64 << 20
	// costOfChunk is what loading a chunk counts for, besides its bytes.
	costOfChunk = 16 << 10
	// costOfExtent is what opening a file counts for, for each of its extents.
	costOfExtent = 8
)

// An Opener opens files for reading at any offset. They share one cache, so memory does not grow with their number.
// Only one goroutine may use an Opener and its files at a time.
type Opener struct {
	ctx    context.Context
	forest Forest
	cache  map[Extent][]byte
	// cached counts towards maxCached.
	cached int64
	// loaded counts towards limit. A read of one byte can load a whole chunk, so the bytes read do not bound the time.
	loaded, limit int64
}

// NewOpener returns an Opener whose reads fail with [provider.ErrLimit] once it has loaded limit bytes.
func (f Forest) NewOpener(ctx context.Context, limit int64) *Opener {
	return &Opener{ctx: ctx, forest: f, cache: map[Extent][]byte{}, limit: limit}
}

// Open returns a reader of any part of file.
func (o *Opener) Open(file Node) io.ReaderAt {
	o.loaded += costOfExtent * int64(len(file.Extents))
	r := &readerAt{opener: o, extents: file.Extents}
	var end int64
	for _, extent := range file.Extents {
		end += extent.Size
		r.ends = append(r.ends, end)
	}
	return r
}

type readerAt struct {
	opener  *Opener
	extents []Extent
	// ends has the offset at which each extent ends.
	ends []int64
}

func (r *readerAt) ReadAt(p []byte, offset int64) (n int, _ error) {
	i := sort.Search(len(r.ends), func(i int) bool { return r.ends[i] > offset })
	for ; n < len(p); i++ {
		if i == len(r.extents) || offset < 0 {
			return n, io.EOF
		}
		data, err := r.opener.contents(r.extents[i])
		if err != nil {
			return n, err
		}
		left := r.ends[i] - offset - int64(n)
		part := p[n:][:min(int64(len(p)-n), left)]
		if data == nil {
			clear(part)
		} else {
			copy(part, data[int64(len(data))-left:])
		}
		n += len(part)
	}
	return n, nil
}

// contents returns the data of an extent, or nil for a hole.
func (o *Opener) contents(e Extent) ([]byte, error) {
	if o.loaded > o.limit {
		return nil, fmt.Errorf("%w: reading the files takes more than %d MiB", provider.ErrLimit, o.limit>>20)
	}
	if data, isCached := o.cache[e]; isCached {
		return data, o.ctx.Err()
	}
	data, err := o.forest.extent(o.ctx, e)
	if err != nil {
		return nil, err
	}
	cost := int64(len(data)) + costOfChunk
	o.loaded += cost
	o.cached += cost
	for other, dropped := range o.cache { // in random order, which no pattern of reads can defeat
		if o.cached <= maxCached {
			break
		}
		delete(o.cache, other)
		o.cached -= int64(len(dropped)) + costOfChunk
	}
	o.cache[e] = data
	return data, nil
}
