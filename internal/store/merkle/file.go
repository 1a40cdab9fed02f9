package merkle

import (
	"context"
	"io"

	"github.com/sandbox/sandbox/internal/store/chunker"
)

// chunkSizes gives a file chunks of about 768 KiB.
var chunkSizes = chunker.Sizes{Min: 256 << 10, Max: 4 << 20, Bits: 19}

// Size returns a file's length, with its holes.
func (n Node) Size() (size int64) {
	for _, extent := range n.Extents {
		size += extent.Size
	}
	return size
}

// Copy writes the contents of file to w, with zeros for its holes.
func (f Forest) Copy(ctx context.Context, w io.Writer, file Node) error {
	for _, extent := range file.Extents {
		data, err := f.extent(ctx, extent)
		if err != nil {
			return err
		}
		if data == nil {
			data = make([]byte, min(extent.Size, int64(chunkSizes.Min)))
		}
		for left := extent.Size; left > 0; left -= int64(len(data)) {
			if _, err := w.Write(data[:min(left, int64(len(data)))]); err != nil {
				return err
			}
		}
	}
	return nil
}

// A FileWriter stores the contents of one file after another, in the same chunks as a [Builder] would.
type FileWriter struct {
	forest  Forest
	chunker chunker.Chunker
	extents []Extent
}

// NewFileWriter returns a FileWriter that is ready for the first file.
func (f Forest) NewFileWriter() *FileWriter { return &FileWriter{forest: f} }

// Write adds p to the current file.
func (w *FileWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		var complete bool
		rest, complete = w.chunker.Take(rest, chunkSizes)
		if !complete {
			continue
		}
		if err := w.endChunk(); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// endChunk stores the contents that the chunker has collected as the current file's next extent.
func (w *FileWriter) endChunk() error {
	if len(w.chunker.Chunk) == 0 {
		return nil
	}
	defer w.chunker.Reset()
	ref, err := w.forest.Put(w.chunker.Chunk)
	w.extents = append(w.extents, Extent{int64(len(w.chunker.Chunk)), ref})
	return err
}

// End returns the file's extents, and starts the next file.
func (w *FileWriter) End() ([]Extent, error) {
	err := w.endChunk()
	extents := w.extents
	w.extents = nil
	return extents, err
}
