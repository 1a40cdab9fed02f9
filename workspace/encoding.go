package workspace

import (
	"crypto/sha256"
	"fmt"
	"math"

	"github.com/fxamacker/cbor/v2"

	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/objects"
)

// Notes and journals are CBOR, since names need not be UTF-8. The options are valid.
var (
	encoding, _ = cbor.EncOptions{Sort: cbor.SortBytewiseLexical, String: cbor.StringToByteString}.EncMode()
	decoding, _ = cbor.DecOptions{
		ByteStringToString: cbor.ByteStringToStringAllowed, FieldNameByteString: cbor.FieldNameByteStringAllowed,
		MaxArrayElements: math.MaxInt32, MaxMapPairs: math.MaxInt32,
	}.DecMode()
)

func readNote(t *catalog.Tx, id, kind string, value any) error {
	data, err := t.Note(id, kind)
	if err == nil && decoding.Unmarshal(data, value) != nil {
		return objects.Corrupt("the %s note of snapshot %.12s is malformed", kind, id)
	}
	return err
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
