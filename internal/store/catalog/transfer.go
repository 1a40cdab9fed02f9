package catalog

import (
	"bufio"
	"cmp"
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
	// maxTop allows for a tree's top node, which its totals leave out.
	maxTop = 1 << 20
)

// An archiveRoom is what an archive may still hold. Export keeps to it too, so that what it writes can be imported.
type archiveRoom struct {
	limits         merkle.Limits
	objects, bytes int64
}

func (t *Tx) roomFor(s Snapshot) *archiveRoom {
	trees := int64(len(s.Trees()))
	return &archiveRoom{t.Limits, t.Limits.Entries, trees * (min(t.Limits.Bytes, 1<<56) + maxTop)}
}

func (r *archiveRoom) take(blob objects.Blob) error {
	switch r.objects, r.bytes = r.objects-1, r.bytes-int64(blob.Size); {
	case r.objects < 0: // each is in an index in memory
		return fmt.Errorf("%w: an archive may hold %d chunks and directories", provider.ErrLimit, r.limits.Entries)
	case r.bytes < 0:
		return fmt.Errorf("%w: the archive expands past what a snapshot may hold, %d MiB in each tree", provider.ErrLimit, r.limits.Bytes>>20)
	}
	return nil
}

// writeCover writes what a snapshot has beside objects: its id, manifest and key.
func (t *Tx) writeCover(w io.Writer, s Snapshot) error {
	key, err := t.WrappedKey(s)
	if err != nil {
		return err
	}
	cover := archiveFormat.with(archiveVersion)
	for _, part := range [][]byte{[]byte(s.ID), s.Text, key} {
		cover = append(binary.BigEndian.AppendUint32(cover, uint32(len(part))), part...)
	}
	_, err = w.Write(cover)
	return err
}

// readCover refuses a memory snapshot that this store's key does not open.
func (t *Tx) readCover(r *bufio.Reader) (s Snapshot, key []byte, err error) {
	if s, key, err = parseCover(r); err == nil && s.Memory != nil {
		_, err = t.Unwrap(s, key)
	}
	return s, key, err
}

func parseCover(r *bufio.Reader) (s Snapshot, key []byte, err error) {
	line, err := r.ReadSlice('\n')
	if err == nil || errors.Is(err, io.EOF) || errors.Is(err, bufio.ErrBufferFull) {
		err = archiveFormat.check("the archive", string(line), archiveVersion)
	}
	if err != nil {
		return s, nil, err
	}
	var parts [3][]byte
	for i := range parts {
		var size uint32
		if err = binary.Read(r, binary.BigEndian, &size); err == nil && size <= MaxManifest {
			parts[i] = make([]byte, size)
			_, err = io.ReadFull(r, parts[i])
		}
		if err != nil || size > MaxManifest {
			return s, nil, objects.Corrupt("its manifest is cut short or too long")
		}
	}
	s, err = Parse(string(parts[0]), parts[1])
	return s, parts[2], err
}

// eachObject calls found once for each object of a snapshot, before that is read.
func (t *Tx) eachObject(ctx context.Context, s Snapshot, found func(objects.Ref) error) error {
	marker := merkle.Marker{Found: found}
	for _, ref := range s.Trees() {
		if err := marker.Mark(ctx, t.Forest, ref); err != nil {
			return err
		}
	}
	return nil
}

// Export writes a snapshot as one stream.
func (t *Tx) Export(ctx context.Context, s Snapshot, w io.Writer) error {
	buffered, meter := bufio.NewWriterSize(w, 256<<10), t.Meter("export", s.ID[:12], Unknown)
	defer meter.End()
	if err := t.writeCover(buffered, s); err != nil {
		return err
	}
	room := t.roomFor(s)
	err := t.eachObject(ctx, s, func(ref objects.Ref) error {
		blob, err := t.GetBlob(ref)
		if err == nil {
			err = room.take(blob)
		}
		if err != nil {
			return err
		}
		meter.Add(len(blob.Stored))
		return objects.WriteBlob(buffered, blob)
	})
	if err != nil {
		return err
	}
	_ = objects.WriteBlob(buffered, objects.Blob{}) // an error sticks
	return buffered.Flush()
}

// Import reads what Export wrote, and keeps nothing of one that is not whole.
func (t *Tx) Import(ctx context.Context, r io.Reader) (Snapshot, error) {
	buffered := bufio.NewReaderSize(r, 256<<10)
	s, key, err := t.readCover(buffered)
	if err != nil {
		return s, err
	}
	meter, room, brought := t.Meter("import", s.ID[:12], Unknown), t.roomFor(s), map[objects.Ref]bool{}
	defer meter.End()
	err = objects.ReadBlobs(buffered, func(blob objects.Blob) error {
		if err := cmp.Or(room.take(blob), ctx.Err()); err != nil {
			return err
		}
		brought[blob.Ref] = true
		meter.Add(len(blob.Stored))
		return t.PutBlob(blob)
	})
	if err != nil {
		return s, err
	}
	// What the store has already does not count, or a hash would be enough to get it.
	err = t.eachObject(ctx, s, func(ref objects.Ref) error {
		if !brought[ref] {
			return objects.Corrupt("the archive lacks object %.12s", ref)
		}
		return nil
	})
	if err != nil {
		return s, err
	}
	return s, t.addKept(s, key)
}
