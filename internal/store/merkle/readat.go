package merkle

import (
	"context"
	"io"
	"sort"
)

// maxCachedExtents bounds the chunks that one readerAt keeps in memory.
const maxCachedExtents = 4

// OpenAt returns a reader of any part of file. Only one goroutine may use it at a time.
func (f Forest) OpenAt(ctx context.Context, file Node) io.ReaderAt {
	r := &readerAt{ctx: ctx, forest: f, extents: file.Extents, cache: map[int][]byte{}}
	var end int64
	for _, extent := range file.Extents {
		end += extent.Size
		r.ends = append(r.ends, end)
	}
	return r
}

type readerAt struct {
	ctx     context.Context
	forest  Forest
	extents []Extent
	// ends has the offset at which each extent ends.
	ends  []int64
	cache map[int][]byte
}

func (r *readerAt) ReadAt(p []byte, offset int64) (n int, _ error) {
	i := sort.Search(len(r.ends), func(i int) bool { return r.ends[i] > offset })
	for ; n < len(p); i++ {
		if i == len(r.extents) || offset < 0 {
			return n, io.EOF
		}
		data, err := r.contents(i)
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

// contents returns the data of extent i, or nil for a hole.
func (r *readerAt) contents(i int) ([]byte, error) {
	if data, isCached := r.cache[i]; isCached {
		return data, r.ctx.Err()
	}
	data, err := r.forest.extent(r.ctx, r.extents[i])
	if err != nil {
		return nil, err
	}
	if len(r.cache) == maxCachedExtents {
		clear(r.cache)
	}
	r.cache[i] = data
	return data, nil
}
