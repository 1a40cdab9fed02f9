package workspace

import (
	"encoding/binary"
	"errors"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A memo records what one capture has read, so that the next capture can skip unchanged files. All its extents
// are in that capture's snapshot, so they last as long as the memo does.
type memo struct {
	Files map[string]storedFile `cbor:"files"`
	// Loose holds the file of each of git's objects, by its id.
	Loose map[string]packedExtents `cbor:"loose"`
	// Fanouts holds each directory of loose objects, by a digest of its owner and its objects' ids.
	Fanouts map[string]merkle.Node `cbor:"fanouts"`
}

// A storedFile is one file in a memo. Its fields are stored by position.
type storedFile struct {
	_     struct{} `cbor:",toarray"`
	Stamp hostfs.Stamp
	// Sensitive is what sniff found in the contents. If the file was left out for that reason, ID is nil.
	Sensitive Reason
	ID        []byte
	Extents   packedExtents
}

// packedExtents are a file's extents in one string, since a large memo takes three times as long to encode as structs.
type packedExtents string

func pack(extents []merkle.Extent) packedExtents {
	var packed []byte
	for _, e := range extents {
		packed = append(binary.BigEndian.AppendUint64(packed, uint64(e.Size)), e.Ref[:]...)
	}
	return packedExtents(packed)
}

func (p packedExtents) unpack() (extents []merkle.Extent) {
	const size = 8 + len(objects.Ref{})
	for ; len(p) >= size; p = p[size:] {
		e := merkle.Extent{Size: int64(binary.BigEndian.Uint64([]byte(p[:8])))}
		copy(e.Ref[:], p[8:])
		extents = append(extents, e)
	}
	return extents
}

// loadMemo sets in.old to the memo of the checkout's last capture, if there is one, and starts in.current.
func (in *importer) loadMemo() {
	ids, _ := in.tx.Noted(in.memoKind) // without a memo, all is read
	for _, id := range ids {
		var found memo
		data, err := in.tx.Note(id, in.memoKind)
		if err == nil && decoding.Unmarshal(data, &found) == nil {
			in.previous, in.old = id, found
			break
		}
	}
	in.current = memo{
		Files:   make(map[string]storedFile, len(in.old.Files)),
		Loose:   make(map[string]packedExtents, len(in.old.Loose)),
		Fanouts: map[string]merkle.Node{},
	}
}

// saveMemo writes the memo as a note of snapshot id, and drops the older memos.
func (in *importer) saveMemo(id string) error {
	if id == in.previous && !in.hasRead {
		return nil
	}
	data, err := unsortedEncoding.Marshal(in.current)
	if err != nil {
		return err
	}
	if err := in.tx.SetNote(id, in.memoKind, data); err != nil {
		return err
	}
	ids, err := in.tx.Noted(in.memoKind)
	for _, other := range ids {
		if other != id {
			err = errors.Join(err, in.tx.DropNote(other, in.memoKind))
		}
	}
	return err
}
