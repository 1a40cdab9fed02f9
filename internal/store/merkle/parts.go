package merkle

import (
	"context"
	"io"
)

// Children lists a directory, by name. Anything else has none.
func (f Forest) Children(dir Node) ([]Node, error) { return f.children(dir) }

// WithChildren returns dir holding the given nodes, which are sorted by name.
func (f Forest) WithChildren(dir Node, children []Node) (Node, error) {
	return f.withChildren(dir, children)
}

// Size is a file's length, with its holes.
func (n Node) Size() (size int64) {
	for _, extent := range n.Extents {
		size += extent.Size
	}
	return size
}

// Copy writes a file's contents, with zeros for its holes.
func (f Forest) Copy(ctx context.Context, w io.Writer, file Node) error {
	for _, extent := range file.Extents {
		data, err := f.extent(ctx, extent)
		if err != nil {
			return err
		}
		if data == nil {
			data = make([]byte, min(extent.Size, minChunk))
		}
		for left := extent.Size; left > 0; left -= int64(len(data)) {
			if _, err := w.Write(data[:min(left, int64(len(data)))]); err != nil {
				return err
			}
		}
	}
	return nil
}

// A FileWriter stores one file after another, cut as a [Builder] would cut them.
type FileWriter struct {
	forest  Forest
	chunker chunker
	extents []Extent
}

// NewFileWriter starts the first file.
func (f Forest) NewFileWriter() *FileWriter { return &FileWriter{forest: f} }

func (w *FileWriter) Write(p []byte) (int, error) {
	for rest, complete := p, false; len(rest) > 0; {
		if rest, complete = w.chunker.take(rest); complete {
			if err := w.endChunk(); err != nil {
				return 0, err
			}
		}
	}
	return len(p), nil
}

func (w *FileWriter) endChunk() error {
	if len(w.chunker.chunk) == 0 {
		return nil
	}
	defer w.chunker.reset()
	ref, err := w.forest.Put(w.chunker.chunk)
	w.extents = append(w.extents, Extent{int64(len(w.chunker.chunk)), ref})
	return err
}

// End returns the file's extents, and starts the next file.
func (w *FileWriter) End() ([]Extent, error) {
	err := w.endChunk()
	extents := w.extents
	w.extents = nil
	return extents, err
}
