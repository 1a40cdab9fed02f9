package gitrepo

import (
	"encoding/binary"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

const (
	indexMagic   = "DIRC"
	extendedFlag = 0x4000
	// skipFlag is among the extended flags.
	skipFlag    = 0x4000
	statSize    = 40
	longestName = 0xfff
)

// errMalformed is the error for a file of git's that cannot be parsed.
func errMalformed(path string) error {
	return fmt.Errorf("%s is damaged, or of a format that this version does not read", path)
}

// Tracked returns the paths in the index, and the directories above them.
func (r *Repo) Tracked() (map[string]bool, error) {
	tracked := map[string]bool{}
	if r.Dir == "" {
		return tracked, nil
	}
	entries, err := r.indexEntries()
	if err != nil {
		return tracked, err
	}
	for _, e := range entries {
		for path := e.Path; path != "" && !tracked[path]; path = path[:max(0, strings.LastIndexByte(path, '/'))] {
			tracked[path] = true
		}
	}
	return tracked, nil
}

// IndexedIDs returns the id of each file in the index, by path.
func (r *Repo) IndexedIDs() (map[string]string, error) {
	entries, err := r.indexEntries()
	ids := make(map[string]string, len(entries))
	for _, e := range entries {
		ids[e.Path] = string(e.ID)
	}
	return ids, err
}

// indexEntries returns the entries of the index, with those of its shared part if the index is split.
func (r *Repo) indexEntries() ([]Entry, error) {
	entries, link, err := r.readIndex("index")
	if err != nil {
		return nil, err
	}
	// The link extension holds the id of the shared index, and then a bitmap of the entries deleted from it.
	idSize := r.Format().size()
	if len(link) < idSize || strings.Trim(link[:idSize], "\x00") == "" {
		return entries, nil
	}
	shared, _, err := r.readIndex(fmt.Sprintf("sharedindex.%x", link[:idSize]))
	if err != nil {
		return nil, err
	}
	dropMarked(shared, link[idSize:])
	return append(shared, entries...), nil
}

// A cursor reads the fields of a binary file. A read past the end returns zeros and sets short.
type cursor struct {
	rest  string
	short bool
}

func (c *cursor) take(n int) string {
	if n < 0 || n > len(c.rest) {
		c.rest = ""
		c.short = true
		return ""
	}
	taken := c.rest[:n]
	c.rest = c.rest[n:]
	return taken
}

// number reads a big-endian integer of size bytes.
func (c *cursor) number(size int) (n uint64) {
	for _, b := range []byte(c.take(size)) {
		n = n<<8 | uint64(b)
	}
	return n
}

// varint reads an integer in git's offset encoding, of at most eight bytes.
func (c *cursor) varint() (n int) {
	for range 8 {
		b := int(c.number(1))
		n = n<<7 | b&0x7f
		if b < 0x80 {
			break
		}
		n++
	}
	return n
}

// readIndex returns the entries of an index file, with only Path, ID and Skip set. It also returns the link
// extension, which names the shared part of a split index.
func (r *Repo) readIndex(name string) (entries []Entry, link string, _ error) {
	path := filepath.Join(r.Dir, name)
	hashSize := r.Format().size()
	text, err := readFile(path)
	if text == "" {
		return nil, "", err
	}
	c := cursor{rest: text}
	magic := c.take(4)
	version := c.number(4)
	count := c.number(4)
	if magic != indexMagic || version < 2 || version > 4 {
		return nil, "", errMalformed(path)
	}
	for previous := (cursor{}); count > 0 && !c.short; count-- {
		start := len(c.rest)
		var e Entry
		c.take(statSize)
		e.ID = []byte(c.take(hashSize))
		if flags := c.number(2); flags&extendedFlag != 0 {
			e.Skip = c.number(2)&skipFlag != 0
		}
		if version == 4 { // a path starts with a part of the previous path
			e.Path = previous.take(len(previous.rest) - c.varint())
		}
		e.Path += c.take(strings.IndexByte(c.rest, 0))
		c.take(1) // the zero after the path
		if version < 4 {
			c.take((len(c.rest) - start) & 7) // padding to a multiple of eight bytes
		}
		entries = append(entries, e)
		previous.rest = e.Path
		c.short = c.short || previous.short
	}
	for len(c.rest) > hashSize {
		kind := c.take(4)
		body := c.take(int(c.number(4)))
		if kind == "link" {
			link = body
		}
	}
	if c.short || len(c.rest) != hashSize {
		return nil, "", errMalformed(path)
	}
	return entries, link, nil
}

// dropMarked clears the entries whose bits are set in an EWAH bitmap.
func dropMarked(entries []Entry, bitmap string) {
	c := cursor{rest: bitmap}
	at := 0
	c.take(4) // the number of bits
	words := cursor{rest: c.take(8 * int(c.number(4)))}
	apply := func(word uint64) {
		for end := min(at+64, len(entries)); at < end; word, at = word>>1, at+1 {
			if word&1 != 0 {
				entries[at] = Entry{}
			}
		}
	}
	for words.rest != "" {
		marker := words.number(8)
		for run := marker >> 1 & (1<<32 - 1); run > 0 && at < len(entries); run-- {
			apply(-(marker & 1))
		}
		for literals := marker >> 33; literals > 0 && words.rest != ""; literals-- {
			apply(words.number(8))
		}
	}
}

// index encodes an index file. The entries must be sorted by path.
func (f Format) index(entries []Entry) []byte {
	version := uint32(2)
	if slices.ContainsFunc(entries, func(e Entry) bool { return e.Skip }) {
		version = 3
	}
	index := binary.BigEndian.AppendUint32([]byte(indexMagic), version)
	index = binary.BigEndian.AppendUint32(index, uint32(len(entries)))
	for _, e := range entries {
		start := len(index)
		seconds, nanoseconds := uint32(e.ModTime.Unix()), uint32(e.ModTime.Nanosecond())
		for _, field := range []uint32{
			seconds, nanoseconds, seconds, nanoseconds, 0, 0, uint32(e.Mode), 0, 0, uint32(e.Size),
		} {
			index = binary.BigEndian.AppendUint32(index, field)
		}
		index = append(index, e.ID...)
		flags := uint16(min(len(e.Path), longestName))
		if e.Skip {
			index = binary.BigEndian.AppendUint16(index, flags|extendedFlag)
			flags = skipFlag
		}
		index = binary.BigEndian.AppendUint16(index, flags)
		index = append(index, e.Path...)
		index = append(index, make([]byte, 8-(len(index)-start)%8)...)
	}
	sum := f.New()
	sum.Write(index)
	return sum.Sum(index)
}
