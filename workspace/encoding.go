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
	encoding, _ = cbor.EncOptions{Sort: cbor.SortBytewiseLexical, String: cbor.StringToByteString}.EncMode()
	decoding, _ = cbor.DecOptions{
		ByteStringToString: cbor.ByteStringToStringAllowed, FieldNameByteString: cbor.FieldNameByteStringAllowed,
		MaxArrayElements: math.MaxInt32, MaxMapPairs: math.MaxInt32,
	}.DecMode()
)

// These are the versions that are written. Every version from 1 up to each is read. Unknown
// fields are ignored, so a new rule, or a new kind of step, takes a new version.
const (
	recordVersion  = 1
	journalVersion = 1
	// A memo is in a note of its own for each version, and can be made again. It holds what sniff found, so a change there takes a new one.
	memoVersion = 1
)

// decode reads the version first, since a later one may have any shape.
func decode(what string, data []byte, newest int, value any) error {
	var first struct {
		Version int `cbor:"version"`
	}
	_ = decoding.Unmarshal(data, &first) // then it has none
	err := catalog.CheckVersion(what, first.Version, newest)
	if err == nil && decoding.Unmarshal(data, value) != nil {
		return objects.Corrupt("%s is malformed", what)
	}
	return err
}

func readNote(t *catalog.Tx, id, kind string, newest int, value any) error {
	data, err := t.Note(id, kind)
	if err != nil {
		return err
	}
	return decode(fmt.Sprintf("the %s note of snapshot %.12s", kind, id), data, newest, value)
}

func writeNote(t *catalog.Tx, id, kind string, value any) error {
	data, err := encoding.Marshal(value)
	if err != nil {
		return err
	}
	return t.SetNote(id, kind, data)
}

// key names the checkout among the store's files.
func (w *Workspace) key() string { return fmt.Sprintf("%.16x", sha256.Sum256([]byte(w.record.Dir))) }
