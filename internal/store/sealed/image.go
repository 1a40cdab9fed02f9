package sealed

import (
	"bytes"
	"context"
	"io"
	"io/fs"
	"sync"

	"filippo.io/age"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
)

// An Image is a sealed tree that is open for reading. It outlasts the session that opened it, and the removal of its
// snapshot. It is safe for concurrent use.
type Image struct {
	// Source, if it is set before the first read, has the segments that the store lacks.
	Source Source

	entries  []entry
	segments []merkle.Extent
	set      *objects.Set
}

// A Source fetches segments from elsewhere.
type Source interface {
	// Fetch adds a segment to a set.
	Fetch(ref objects.Ref, into *objects.Set) error
	// Close may be called more than once.
	Close()
}

// filesOf returns the two files of a sealed tree.
func filesOf(forest merkle.Forest, ref objects.Ref) (index, segments merkle.Node, _ error) {
	top, err := forest.Top(ref)
	if err != nil {
		return index, segments, err
	}
	files, err := forest.Children(top)
	if err != nil {
		return index, segments, err
	}
	if len(files) != 2 || files[0].Name != indexName || files[1].Name != segmentsName {
		return index, segments, objects.Corrupt("object %.12s is not sealed memory", ref)
	}
	return files[0], files[1], nil
}

// Segments lists those of a sealed tree.
func Segments(forest merkle.Forest, ref objects.Ref) (refs []objects.Ref, _ error) {
	_, segments, err := filesOf(forest, ref)
	for _, segment := range segments.Extents {
		refs = append(refs, segment.Ref)
	}
	return refs, err
}

// Open decrypts the index of a sealed tree. The image must be closed.
func Open(ctx context.Context, forest merkle.Forest, ref objects.Ref, key *age.X25519Identity) (*Image, error) {
	index, segments, err := filesOf(forest, ref)
	if err != nil {
		return nil, err
	}
	var encrypted bytes.Buffer
	if err := forest.Copy(ctx, &encrypted, index); err != nil {
		return nil, err
	}
	image := &Image{segments: segments.Extents, set: objects.NewSet()}
	if image.entries, err = readIndex(&encrypted, key); err != nil {
		return nil, err
	}
	for _, segment := range image.segments {
		if err := image.set.Add(forest.Session, segment.Ref); err != nil {
			image.Close()
			return nil, err
		}
	}
	return image, nil
}

// Missing lists the segments that have to come from a Source.
func (m *Image) Missing() (refs []objects.Ref) {
	for _, segment := range m.segments {
		if !m.set.Has(segment.Ref) {
			refs = append(refs, segment.Ref)
		}
	}
	return refs
}

// Close releases the image's files and its Source. It may be called more than once, and ends a read that waits.
func (m *Image) Close() {
	if m.Source != nil {
		m.Source.Close()
	}
	m.set.Close()
}

// File returns a reader of the file at path in a part. A read fails before it gives a byte that has not been verified.
func (m *Image) File(part, path string) (*io.SectionReader, error) {
	for _, e := range m.entries {
		if e.Part == part && e.Path == path && !e.IsDir && e.SameAs == "" {
			return io.NewSectionReader(file{m, e.Chunks}, 0, e.Chunks.size()), nil
		}
	}
	return nil, &fs.PathError{Op: "open", Path: path, Err: fs.ErrNotExist}
}

// A file is the [io.ReaderAt] of one entry.
type file struct {
	image  *Image
	chunks chunkTable
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func (f file) ReadAt(p []byte, offset int64) (n int, _ error) {
	s, _ := scratches.Get().(*scratch)
	defer scratches.Put(s)
	for i := f.chunks.find(offset); n < len(p); i++ {
		if i == f.chunks.count() {
			return n, io.EOF
		}
		c := f.chunks.at(i)
		skip := offset + int64(n) - f.chunks.start(i)
		part := p[n:][:min(int64(len(p)-n), c.size-skip)]
		if err := f.image.readPart(part, c, skip, s); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

// readPart fills part with the contents of c from skip on.
func (m *Image) readPart(part []byte, c chunk, skip int64, s *scratch) error {
	if c.isHole() {
		clear(part)
		return nil
	}
	isWellFormed := c.size > 0 && c.size <= chunkSize && int64(c.stored) <= c.size+tagSize
	if !isWellFormed || int(c.segment) >= len(m.segments) {
		return objects.Corrupt("the memory's index is malformed")
	}
	segment := m.segments[c.segment].Ref
	if m.Source != nil && !m.set.Has(segment) {
		if err := m.Source.Fetch(segment, m.set); err != nil {
			return err
		}
	}
	stored := s.stored[:c.stored]
	if err := m.set.ReadAt(segment, stored, int64(c.offset)); err != nil {
		return err
	}
	if int64(len(part)) == c.size {
		return c.open(part, stored)
	}
	plain := s.plain[:c.size]
	if err := c.open(plain, stored); err != nil {
		return err
	}
	copy(part, plain[skip:])
	return nil
}

// WritePart writes the tree in one part to w. It writes nothing if the image has no such part.
func (m *Image) WritePart(ctx context.Context, part string, w provider.TreeWriter) error {
	if m.Source != nil {
		defer context.AfterFunc(ctx, m.Source.Close)()
	}
	buffer := make([]byte, 16*chunkSize)
	for _, e := range m.entries {
		if e.Part != part {
			continue
		}
		mode := fs.FileMode(0o644)
		if e.IsDir {
			mode = fs.ModeDir | 0o755
		}
		if err := w.Entry(provider.Entry{Path: e.Path, Mode: mode, SameAs: e.SameAs}); err != nil {
			return err
		}
		if err := (file{m, e.Chunks}).writeTo(ctx, w, buffer); err != nil {
			return err
		}
	}
	return nil
}

// writeTo writes the file's contents to w, as many chunks at a time as fit in buffer.
func (f file) writeTo(ctx context.Context, w provider.TreeWriter, buffer []byte) error {
	for i := 0; i < f.chunks.count(); {
		if err := ctx.Err(); err != nil {
			return err
		}
		if c := f.chunks.at(i); c.isHole() {
			if err := w.Hole(c.size); err != nil {
				return err
			}
			i++
			continue
		}
		start := f.chunks.start(i)
		for last := min(i+len(buffer)/chunkSize, f.chunks.count()); i < last && !f.chunks.at(i).isHole(); {
			i++
		}
		data := buffer[:max(0, min(f.chunks.start(i)-start, int64(len(buffer))))]
		if _, err := f.ReadAt(data, start); err != nil {
			return err
		}
		if err := w.Data(data); err != nil {
			return err
		}
	}
	return nil
}
