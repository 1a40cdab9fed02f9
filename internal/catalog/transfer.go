package catalog

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"

	"github.com/sandbox/sandbox/internal/merkle"
	"github.com/sandbox/sandbox/internal/objects"
	"github.com/sandbox/sandbox/provider"
)

const (
	archiveMagic = "sandbox snapshot archive 1\n"
	// objectCost is charged beside an object's size, so that tiny ones are bounded too.
	objectCost = 4096
)

// writeCover writes what a snapshot has beside objects: its id, manifest and key.
func (t *Tx) writeCover(w io.Writer, s Snapshot) error {
	key, err := t.WrappedKey(s)
	if err != nil {
		return err
	}
	cover := []byte(archiveMagic)
	for _, part := range [][]byte{[]byte(s.ID), s.Text, key} {
		cover = append(binary.BigEndian.AppendUint32(cover, uint32(len(part))), part...)
	}
	_, err = w.Write(cover)
	return err
}

// readCover refuses a memory snapshot that this store's key does not open.
func (t *Tx) readCover(r io.Reader) (s Snapshot, key []byte, err error) {
	magic := make([]byte, len(archiveMagic))
	if _, err := io.ReadFull(r, magic); err != nil || string(magic) != archiveMagic {
		return s, nil, objects.Corrupt("it is not a snapshot archive that this version reads")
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
	if s, err = Parse(string(parts[0]), parts[1]); err == nil && s.Memory != nil {
		_, err = t.Unwrap(s, parts[2])
	}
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
	err := t.eachObject(ctx, s, func(ref objects.Ref) error {
		blob, err := t.GetBlob(ref)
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
	meter, room, brought := t.Meter("import", s.ID[:12], Unknown), t.Limits.Bytes+t.Limits.Entries*objectCost, map[objects.Ref]bool{}
	defer meter.End()
	var total int64
	err = objects.ReadBlobs(buffered, func(blob objects.Blob) error {
		total, room = total+int64(blob.Size), room-int64(blob.Size)-objectCost
		if room < 0 || total > 2*t.Limits.Bytes {
			return fmt.Errorf("%w: the archive expands past what a snapshot may hold, %d MiB", provider.ErrLimit, t.Limits.Bytes>>20)
		}
		if err := ctx.Err(); err != nil {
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
	return s, t.Add(s, key)
}
