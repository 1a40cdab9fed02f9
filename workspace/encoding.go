package workspace

import (
	"crypto/sha256"
	"fmt"
	"math"

	"github.com/fxamacker/cbor/v2"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
)

// Notes and journals are CBOR, since names need not be UTF-8. The options are valid.
var (
	encoding, _         = cbor.EncOptions{Sort: cbor.SortBytewiseLexical, String: cbor.StringToByteString}.EncMode()
	unsortedEncoding, _ = cbor.EncOptions{String: cbor.StringToByteString}.EncMode()
	decoding, _         = cbor.DecOptions{
		ByteStringToString: cbor.ByteStringToStringAllowed, FieldNameByteString: cbor.FieldNameByteStringAllowed,
		MaxArrayElements: math.MaxInt32, MaxMapPairs: math.MaxInt32,
	}.DecMode()
)

// These are the versions that are written. Every version from 1 up to each is read. Unknown fields are ignored,
// so a new rule, or a new kind of step, needs a new version.
const (
	recordVersion  = 1
	journalVersion = 1
	// memoVersion is part of the name of a memo's note, and a memo can always be made again. A memo holds what
	// sniff found, so a change to sniff needs a new version.
	memoVersion = 3
)

// unmarshalVersioned decodes data into value. It checks the version first, since a later version may have any
// shape. what names the data in errors.
func unmarshalVersioned(what string, data []byte, newest int, value any) error {
	var first struct {
		Version int `cbor:"version"`
	}
	_ = decoding.Unmarshal(data, &first) // malformed data has version 0, which CheckVersion refuses
	if err := catalog.CheckVersion(what, first.Version, newest); err != nil {
		return err
	}
	if decoding.Unmarshal(data, value) != nil {
		return objects.Corrupt("%s is malformed", what)
	}
	return nil
}

// readNote decodes a snapshot's note of some kind, whose version may be at most newest.
func readNote(t *catalog.Tx, id, kind string, newest int, value any) error {
	data, err := t.Note(id, kind)
	if err != nil {
		return err
	}
	return unmarshalVersioned(fmt.Sprintf("the %s note of snapshot %.12s", kind, id), data, newest, value)
}

// key names the checkout among the store's files.
func (w *Workspace) key() string { return fmt.Sprintf("%.16x", sha256.Sum256([]byte(w.record.Dir))) }
