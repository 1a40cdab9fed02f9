package objects

import (
	"bufio"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A pack file has its blobs, then an index of one header for each, then a trailer. The trailer is the number of blobs,
// and the hash of the index and that number. A pack has no version: another layout or compression needs a new
// suffix, and a new format of the store.
const (
	packSuffix  = ".pack"
	draftSuffix = ".draft"
	packSize    = 32 << 20
	trailerSize = 4 + sha256.Size
)

// A pack is the index of one pack file.
type pack struct {
	path    string
	headers []header
	size    int64 // of its blobs
}

// A location is where one copy of a blob is, with the sizes from its header.
type location struct {
	pack         *pack
	offset       int64
	size, stored uint32
}

// locate adds the location of each blob of p to an index. An object can have several, since concurrent saves and
// repairs store it more than once.
func (p *pack) locate(into map[Ref][]location) {
	var offset int64
	for _, h := range p.headers {
		into[h.Ref] = append(into[h.Ref], location{p, offset, h.Size, h.Stored})
		offset += int64(h.Stored)
	}
}

// readPack reads and verifies the index of the pack file at path.
func readPack(path string) (*pack, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	damaged := Corrupt("the index of %s is unreadable", path)
	var trailer [trailerSize]byte
	if _, err := file.ReadAt(trailer[:], info.Size()-trailerSize); err != nil {
		return nil, damaged
	}
	indexSize := int64(binary.BigEndian.Uint32(trailer[:])) * headerSize
	p := &pack{path: path, size: info.Size() - trailerSize - indexSize}
	if p.size < 0 {
		return nil, damaged
	}
	index := make([]byte, indexSize+4)
	if _, err := file.ReadAt(index, p.size); err != nil || sha256.Sum256(index) != Ref(trailer[4:]) {
		return nil, damaged
	}
	for entry := range slices.Chunk(index[:indexSize], headerSize) {
		h, err := parseHeader(entry)
		if err != nil {
			return nil, damaged
		}
		p.headers = append(p.headers, h)
	}
	return p, nil
}

// A draft is a pack that is being written.
type draft struct {
	*pack
	file *os.File
	*bufio.Writer
}

// newDraft creates an empty draft with a random name in dir.
func newDraft(dir string) (*draft, error) {
	path := filepath.Join(dir, strings.ToLower(rand.Text())+draftSuffix)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	return &draft{&pack{path: path}, file, bufio.NewWriterSize(file, 256<<10)}, nil
}

// add appends b to the draft, and returns its location.
func (d *draft) add(b Blob) (location, error) {
	at := location{d.pack, d.size, b.Size, uint32(len(b.Stored))}
	d.headers = append(d.headers, b.header())
	d.size += int64(len(b.Stored))
	_, err := d.Write(b.Stored)
	return at, err
}

// finish writes the index and the trailer, makes the file durable, and closes it even after a failure.
func (d *draft) finish() error {
	var index []byte
	for _, h := range d.headers {
		index = h.appendTo(index)
	}
	index = binary.BigEndian.AppendUint32(index, uint32(len(d.headers)))
	sum := sha256.Sum256(index)
	_, _ = d.Write(append(index, sum[:]...)) // Flush returns the error again
	flushErr := d.Flush()
	return errors.Join(flushErr, hostfs.SyncAndClose(d.file))
}
