package tree

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/fxamacker/cbor/v2"

	"github.com/sandbox/sandbox/provider"
)

// A stream is a sequence of records. A record is a kind, a number, and for an entry, an omission or data, that many
// bytes. Memory snapshots hold streams, and also agents that write streams, so no kind of record can ever change.
// Something new needs a new kind.
const (
	kindEntry byte = 1
	kindData  byte = 2
	kindHole  byte = 3
	kindEnd   byte = 4
	// kindOmission is an entry that has [provider.Entry.Omitted].
	kindOmission byte = 5

	maxRecord = 1 << 20
)

// A record is the stored form of an entry. Its fields are stored by position.
type record struct {
	_                   struct{} `cbor:",toarray"`
	Path, Target, Same  string
	Mode                fs.FileMode
	UID, GID            uint32
	Major, Minor        uint32
	Seconds, Nanosecond int64
	Xattrs              map[string][]byte
	Removed, Opaque     bool
}

// MaxElements and MaxXattrs bound the arrays and the maps that [Decoding] accepts.
const (
	MaxElements = 1 << 21
	MaxXattrs   = 1 << 10
)

// maxXattrBytes leaves room in a record for the longest paths.
const maxXattrBytes = 768 << 10

// CheckXattrs refuses extended attributes that would not fit in a stream's record.
func CheckXattrs(xattrs map[string][]byte) error {
	size := 0
	for name, value := range xattrs {
		size += len(name) + len(value)
	}
	if len(xattrs) > MaxXattrs || size > maxXattrBytes {
		return fmt.Errorf("%w: a file may have %d attributes, of %d KiB in all",
			provider.ErrLimit, MaxXattrs, maxXattrBytes>>10)
	}
	return nil
}

// Encoding and Decoding are the CBOR modes of streams and stored trees. They keep strings as bytes, because names
// need not be UTF-8.
var (
	Encoding, _ = cbor.EncOptions{String: cbor.StringToByteString, Sort: cbor.SortCoreDeterministic}.EncMode()
	Decoding, _ = cbor.DecOptions{
		ByteStringToString: cbor.ByteStringToStringAllowed,
		IndefLength:        cbor.IndefLengthForbidden, TagsMd: cbor.TagsForbidden,
		MaxNestedLevels: 8, MaxArrayElements: MaxElements, MaxMapPairs: MaxXattrs,
	}.DecMode()
)

// Encode writes the tree from produce to w as a stream.
func Encode(w io.Writer, produce func(provider.TreeWriter) error) error {
	e := encoder{bufio.NewWriterSize(w, 64<<10)}
	if err := produce(e); err != nil {
		return err
	}
	if err := e.write(kindEnd, 0, nil); err != nil {
		return err
	}
	return e.Flush()
}

// An encoder is the [provider.TreeWriter] that Encode gives to its producer.
type encoder struct{ *bufio.Writer }

// write writes one record.
func (e encoder) write(kind byte, number int64, data []byte) error {
	start := binary.AppendUvarint(append(e.AvailableBuffer(), kind), uint64(number))
	_, _ = e.Write(start) // the next Write returns the error again
	_, err := e.Write(data)
	return err
}

func (e encoder) Entry(x provider.Entry) error {
	if x.Omitted != nil {
		data, err := Encoding.Marshal(omissionOf(x))
		if err != nil {
			return err
		}
		return e.write(kindOmission, int64(len(data)), data)
	}
	if err := CheckXattrs(x.Xattrs); err != nil {
		return err
	}
	data, err := Encoding.Marshal(record{
		Path: x.Path, Target: x.Target, Same: x.SameAs, Mode: x.Mode, UID: x.UID, GID: x.GID,
		Major: x.Major, Minor: x.Minor, Seconds: x.ModTime.Unix(), Nanosecond: int64(x.ModTime.Nanosecond()),
		Xattrs: x.Xattrs, Removed: x.Removed, Opaque: x.Opaque,
	})
	if err != nil {
		return err
	}
	if len(data) > maxRecord {
		return fmt.Errorf("%w: the file's path, target and attributes take more than %d bytes",
			provider.ErrLimit, maxRecord)
	}
	return e.write(kindEntry, int64(len(data)), data)
}

func (e encoder) Data(p []byte) error {
	for part := range slices.Chunk(p, maxRecord) {
		if err := e.write(kindData, int64(len(part)), part); err != nil {
			return err
		}
	}
	return nil
}

func (e encoder) Hole(size int64) error { return e.write(kindHole, size, nil) }

var errMalformed = errors.New("a malformed stream of files")

// Decode writes the tree in the stream r to w. A stream that is cut short is an error.
func Decode(r io.Reader, w provider.TreeWriter) error {
	d := decoder{r: bufio.NewReaderSize(r, 64<<10)}
	for {
		kind, number, err := d.next()
		switch {
		case errors.Is(err, io.EOF):
			return io.ErrUnexpectedEOF
		case err != nil, kind == kindEnd:
			return err
		case kind == kindData:
			err = w.Data(d.buf)
		case kind == kindHole:
			err = w.Hole(number)
		case kind == kindOmission:
			var o omission
			if Decoding.Unmarshal(d.buf, &o) != nil {
				return errMalformed
			}
			err = w.Entry(provider.Entry{Path: o.Path, Omitted: o})
		default:
			var x record
			if Decoding.Unmarshal(d.buf, &x) != nil {
				return errMalformed
			}
			err = w.Entry(provider.Entry{
				Path: x.Path, Target: x.Target, SameAs: x.Same, Mode: x.Mode, UID: x.UID, GID: x.GID,
				Major: x.Major, Minor: x.Minor, ModTime: time.Unix(x.Seconds, x.Nanosecond),
				Xattrs: x.Xattrs, Removed: x.Removed, Opaque: x.Opaque,
			})
		}
		if err != nil {
			return err
		}
	}
}

// DecodeFile is [Decode] for the stream in the file at path.
func DecodeFile(path string, w provider.TreeWriter) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return Decode(file, w)
}

// A decoder reads the records of a stream, which it does not trust.
type decoder struct {
	r   *bufio.Reader
	buf []byte
}

// next reads one record, and leaves its bytes, if it has any, in d.buf.
func (d *decoder) next() (kind byte, number int64, err error) {
	if kind, err = d.r.ReadByte(); err != nil {
		return 0, 0, err
	}
	unsigned, err := binary.ReadUvarint(d.r)
	number = int64(unsigned)
	switch {
	case err != nil, kind == kindEnd, kind == kindHole && number > 0:
		return kind, number, err
	case kind != kindEntry && kind != kindData && kind != kindOmission, number <= 0, number > maxRecord:
		return 0, 0, errMalformed
	}
	if int64(cap(d.buf)) < number {
		d.buf = make([]byte, number)
	}
	d.buf = d.buf[:number]
	_, err = io.ReadFull(d.r, d.buf)
	return kind, number, err
}
