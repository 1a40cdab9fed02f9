package sealed

import (
	"bytes"
	"context"
	"io/fs"
	"runtime"
	"sync"

	"filippo.io/age"
	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
)

const (
	// blockSize is how much of a file one worker takes at a time. A block's new chunks become one segment.
	blockSize  = 4 << 20
	maxWorkers = 8
)

// A Writer makes a sealed tree. Its session must not be used for anything else until Finish or Wait has returned.
type Writer struct {
	forest  merkle.Forest
	parent  parent
	workers *errgroup.Group
	// failed ends with the first worker's failure, or with the caller's context.
	failed context.Context
	blocks sync.Pool

	// mu guards the rest.
	mu       sync.Mutex
	files    []*newFile
	segments []merkle.Extent
	numbers  map[objects.Ref]uint32
	// taken counts the bytes that have been given to workers, and a little for each name and hole.
	taken int64
}

// A newFile is an entry whose chunks are still being sealed.
type newFile struct {
	entry
	// runs has the chunks of each block and hole, in order. Workers fill them in.
	runs []*[]chunk
	// holes counts the bytes in the holes among runs.
	holes int64
}

// A block has the buffers of one worker's task.
type block struct {
	data, segment []byte
	scratch
}

// NewWriter returns a Writer that shares what it can with earlier, which may be nil, and must be of the same store.
func NewWriter(ctx context.Context, forest merkle.Forest, earlier *Image) *Writer {
	w := &Writer{forest: forest, parent: newParent(earlier), numbers: map[objects.Ref]uint32{}}
	w.workers, w.failed = errgroup.WithContext(ctx)
	w.workers.SetLimit(min(runtime.GOMAXPROCS(0), maxWorkers))
	w.blocks.New = func() any { return &block{data: make([]byte, 0, blockSize)} }
	return w
}

// take counts size, and fails past the store's limit or after a worker's failure.
func (w *Writer) take(size int) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.taken += int64(size)
	if limit := w.forest.Limits.Bytes; w.taken > limit {
		return &merkle.TooLargeError{Limit: limit, Excess: w.taken - limit}
	}
	return context.Cause(w.failed)
}

var zeroPage = make([]byte, pageSize)

// sealBlock stores b.data, and returns its chunks.
func (w *Writer) sealBlock(b *block) (chunks []chunk, _ error) {
	b.segment = b.segment[:0]
	// fresh has the positions in chunks of those that go in b.segment.
	var fresh []int
	// The bytes from start to end are new, and not yet sealed.
	var start, end int
	sealNew := func() {
		if start == end {
			return
		}
		var c chunk
		b.segment, c = b.seal(b.segment, b.data[start:end])
		fresh = append(fresh, len(chunks))
		chunks = append(chunks, c)
		start = end
	}
	for end < len(b.data) {
		if known, isKnown := w.findKnown(b.data[end:], &b.scratch); isKnown {
			sealNew()
			chunks = append(chunks, known)
			end += int(known.size)
			start = end
			continue
		}
		end = min(end+pageSize, len(b.data))
		if end-start == chunkSize {
			sealNew()
		}
	}
	sealNew()
	if len(fresh) == 0 {
		return chunks, nil
	}
	ref, err := w.forest.PutEncrypted(b.segment)
	number := w.numberOf(merkle.Extent{Size: int64(len(b.segment)), Ref: ref})
	for _, i := range fresh {
		chunks[i].segment = number
	}
	return chunks, err
}

// findKnown returns a chunk with which data starts, if that need not be stored: a page of zeros, or the parent's.
func (w *Writer) findKnown(data []byte, s *scratch) (_ chunk, found bool) {
	if bytes.HasPrefix(data, zeroPage) {
		return chunk{size: pageSize}, true
	}
	c, found := w.parent.match(data, s)
	if found {
		c.segment = w.numberOf(w.parent.segments[c.segment])
	}
	return c, found
}

// numberOf returns the number of a segment in the new tree.
func (w *Writer) numberOf(segment merkle.Extent) uint32 {
	w.mu.Lock()
	defer w.mu.Unlock()
	number, isListed := w.numbers[segment.Ref]
	if !isListed {
		number = uint32(len(w.segments))
		w.numbers[segment.Ref] = number
		w.segments = append(w.segments, segment)
	}
	return number
}

// Wait waits for the workers, and returns the first failure. Every [PartWriter] must be done with.
func (w *Writer) Wait() error { return w.workers.Wait() }

// Finish stores the index under a new key, and returns the tree. Every [PartWriter] must have been closed.
func (w *Writer) Finish() (_ objects.Ref, key *age.X25519Identity, err error) {
	if err := w.Wait(); err != nil {
		return objects.Ref{}, nil, err
	}
	if key, err = age.GenerateX25519Identity(); err != nil {
		return objects.Ref{}, nil, err
	}
	index := w.forest.NewFileWriter()
	if err := writeIndex(index, w.entries(), key); err != nil {
		return objects.Ref{}, nil, err
	}
	indexExtents, err := index.End()
	if err != nil {
		return objects.Ref{}, nil, err
	}
	top, err := w.forest.WithChildren(merkle.Node{Mode: fs.ModeDir | 0o700}, []merkle.Node{
		{Name: indexName, Mode: 0o600, Extents: indexExtents},
		{Name: segmentsName, Mode: 0o600, Extents: w.segments},
	})
	if err != nil {
		return objects.Ref{}, nil, err
	}
	ref, err := w.forest.PutTree(top)
	return ref, key, err
}

func (w *Writer) entries() (entries []*entry) {
	for _, f := range w.files {
		for _, run := range f.runs {
			for _, c := range *run {
				f.Chunks = f.Chunks.with(c)
			}
		}
		entries = append(entries, &f.entry)
	}
	return entries
}
