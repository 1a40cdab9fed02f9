package catalog

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
)

const (
	archiveFormat formatLine = "sandbox snapshot archive"
	// maxTop is the room for a tree's top node, which the tree's totals leave out.
	maxTop = 1 << 20
)

// An archiveRoom counts how much more an archive may hold. Export keeps to the same limits as Import, so that whatever
// is exported can be imported.
type archiveRoom struct {
	limits         merkle.Limits
	objects, bytes int64
}

// roomFor returns the room in an empty archive of the snapshot s.
func (t *Tx) roomFor(s Snapshot) *archiveRoom {
	trees := int64(len(s.Trees()))
	return &archiveRoom{t.Limits, t.Limits.Entries, trees * (min(t.Limits.Bytes, 1<<56) + maxTop)}
}

// take counts blob, and fails if there was no room for it.
func (r *archiveRoom) take(blob objects.Blob) error {
	r.objects--
	r.bytes -= int64(blob.Size)
	switch {
	case r.objects < 0: // each object takes memory in an index
		return fmt.Errorf("%w: an archive may hold %d chunks and directories", provider.ErrLimit, r.limits.Entries)
	case r.bytes < 0:
		return fmt.Errorf("%w: the archive expands past what a snapshot may hold, %d MiB in each tree",
			provider.ErrLimit, r.limits.Bytes>>20)
	}
	return nil
}

// writeCover writes the format line, and then the id, manifest and wrapped key of s, each after its length.
func (t *Tx) writeCover(w io.Writer, s Snapshot) error {
	key, err := t.WrappedKey(s)
	if err != nil {
		return err
	}
	cover := archiveFormat.with(archiveVersion)
	for _, part := range [][]byte{[]byte(s.ID), s.Text, key} {
		cover = binary.BigEndian.AppendUint32(cover, uint32(len(part)))
		cover = append(cover, part...)
	}
	_, err = w.Write(cover)
	return err
}

// readCover is like parseCover, but refuses a memory snapshot that this store's key does not open.
func (t *Tx) readCover(r *bufio.Reader) (s Snapshot, key []byte, err error) {
	if s, key, err = parseCover(r); err != nil {
		return s, nil, err
	}
	return s, key, t.checkKey(s, key)
}

// parseCover reads what writeCover wrote.
func parseCover(r *bufio.Reader) (s Snapshot, key []byte, err error) {
	line, err := r.ReadSlice('\n')
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, bufio.ErrBufferFull) {
		return s, nil, err
	}
	if err := archiveFormat.check("the archive", string(line), archiveVersion); err != nil {
		return s, nil, err
	}
	var parts [3][]byte // the id, the manifest and the key
	for i := range parts {
		var ok bool
		if parts[i], ok = readCoverPart(r); !ok {
			return s, nil, objects.Corrupt("the snapshot's manifest is cut short or too long")
		}
	}
	s, err = Parse(string(parts[0]), parts[1])
	return s, parts[2], err
}

// readCoverPart reads a length and that many bytes. It reports false if they are cut short or too many.
func readCoverPart(r io.Reader) (part []byte, ok bool) {
	var size uint32
	if err := binary.Read(r, binary.BigEndian, &size); err != nil || size > MaxManifest {
		return nil, false
	}
	part = make([]byte, size)
	_, err := io.ReadFull(r, part)
	return part, err == nil
}

// eachObject calls found once for each object of the snapshot s, before the object is read.
func (t *Tx) eachObject(ctx context.Context, s Snapshot, found func(objects.Ref) error) error {
	marker := merkle.Marker{Found: found}
	for _, ref := range s.Trees() {
		if err := marker.Mark(ctx, t.Forest, ref); err != nil {
			return err
		}
	}
	return nil
}

// Export writes the snapshot s to w as an archive: its cover, and then a stream of its objects.
func (t *Tx) Export(ctx context.Context, s Snapshot, w io.Writer) error {
	if err := t.completeMemory(ctx, s); err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(w, 256<<10)
	meter := t.Meter("export", s.ID[:12], Unknown)
	defer meter.End()
	if err := t.writeCover(buffered, s); err != nil {
		return err
	}
	room := t.roomFor(s)
	err := t.eachObject(ctx, s, func(ref objects.Ref) error {
		blob, err := t.GetBlob(ref)
		if err != nil {
			return err
		}
		if err := room.take(blob); err != nil {
			return err
		}
		meter.Add(len(blob.Stored))
		return objects.WriteBlob(buffered, blob)
	})
	if err != nil {
		return err
	}
	_ = objects.WriteBlob(buffered, objects.Blob{}) // Flush returns the error again
	return buffered.Flush()
}

// Import adds the snapshot in an archive. It keeps nothing of an archive that is damaged or incomplete.
func (t *Tx) Import(ctx context.Context, r io.Reader) (Snapshot, error) {
	buffered := bufio.NewReaderSize(r, 256<<10)
	s, key, err := t.readCover(buffered)
	if err != nil {
		return s, err
	}
	meter := t.Meter("import", s.ID[:12], Unknown)
	defer meter.End()
	room := t.roomFor(s)
	inArchive := map[objects.Ref]bool{}
	err = objects.ReadBlobs(buffered, func(blob objects.Blob) error {
		if err := room.take(blob); err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		inArchive[blob.Ref] = true
		meter.Add(len(blob.Stored))
		return t.PutBlob(blob)
	})
	if err != nil {
		return s, err
	}
	// Objects that the store has already do not count. Otherwise an archive could get any object by naming its hash.
	err = t.eachObject(ctx, s, func(ref objects.Ref) error {
		if !inArchive[ref] {
			return objects.Corrupt("the archive lacks object %.12s", ref)
		}
		return nil
	})
	if err != nil {
		return s, err
	}
	return s, t.addKept(s, key)
}
