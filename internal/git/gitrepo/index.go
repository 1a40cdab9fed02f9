package gitrepo

import (
	"encoding/binary"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
)

const (
	indexMagic   = "DIRC"
	extendedFlag = 0x4000
	statSize     = 40
	longestName  = 0xfff
)

var errMalformed = errors.New("it is damaged, or of a format that this version does not read")

// Tracked returns the paths in the index, and the directories above them.
func (r *Repo) Tracked() (map[string]bool, error) {
	tracked := map[string]bool{}
	if r.Dir == "" {
		return tracked, nil
	}
	entries, link, err := r.readIndex("index")
	if size := r.Format().size(); err == nil && len(link) >= size && strings.Trim(link[:size], "\x00") != "" {
		var shared []Entry
		shared, _, err = r.readIndex(fmt.Sprintf("sharedindex.%x", link[:size]))
		dropMarked(shared, link[size:])
		entries = append(shared, entries...)
	}
	for _, e := range entries {
		for path := e.Path; path != "" && !tracked[path]; path = path[:max(0, strings.LastIndexByte(path, '/'))] {
			tracked[path] = true
		}
	}
	return tracked, err
}

// A cursor reads fields. Past the end it gives zeros, and remembers that.
type cursor struct {
	rest  string
	short bool
}

func (c *cursor) take(n int) string {
	if n < 0 || n > len(c.rest) {
		c.rest, c.short = "", true
		return ""
	}
	taken := c.rest[:n]
	c.rest = c.rest[n:]
	return taken
}

func (c *cursor) number(size int) (n uint64) {
	for _, b := range []byte(c.take(size)) {
		n = n<<8 | uint64(b)
	}
	return n
}

func (c *cursor) varint() (n int) {
	for range 4 {
		b := int(c.number(1))
		if n = n<<7 | b&0x7f; b < 0x80 {
			break
		}
		n++
	}
	return n
}

// readIndex also returns the extension that says where a split index has its other part.
func (r *Repo) readIndex(name string) (entries []Entry, link string, _ error) {
	path, hashSize := filepath.Join(r.Dir, name), r.Format().size()
	text, err := readFile(path)
	if text == "" {
		return nil, "", err
	}
	c := cursor{rest: text}
	magic, version, count := c.take(4), c.number(4), c.number(4)
	if magic != indexMagic || version < 2 || version > 4 {
		return nil, "", fmt.Errorf("%s: %w", path, errMalformed)
	}
	for previous := (cursor{}); count > 0 && !c.short; count-- {
		start := len(c.rest)
		var e Entry
		if c.take(statSize + hashSize); c.number(2)&extendedFlag != 0 {
			c.take(2)
		}
		if version == 4 {
			e.Path = previous.take(len(previous.rest) - c.varint())
		}
		e.Path += c.take(strings.IndexByte(c.rest, 0))
		if c.take(1); version < 4 {
			c.take((len(c.rest) - start) & 7)
		}
		entries, previous.rest, c.short = append(entries, e), e.Path, c.short || previous.short
	}
	for len(c.rest) > hashSize {
		if kind, body := c.take(4), c.take(int(c.number(4))); kind == "link" {
			link = body
		}
	}
	if c.short || len(c.rest) != hashSize {
		return nil, "", fmt.Errorf("%s: %w", path, errMalformed)
	}
	return entries, link, nil
}

// dropMarked clears the entries whose bits are set in an EWAH bitmap.
func dropMarked(entries []Entry, bitmap string) {
	c, at := cursor{rest: bitmap}, 0
	c.take(4)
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

// index takes entries that are sorted by path.
func (f Format) index(entries []Entry) []byte {
	index := binary.BigEndian.AppendUint32([]byte(indexMagic+"\x00\x00\x00\x02"), uint32(len(entries)))
	for _, e := range entries {
		start, seconds, nanoseconds := len(index), uint32(e.ModTime.Unix()), uint32(e.ModTime.Nanosecond())
		for _, field := range []uint32{seconds, nanoseconds, seconds, nanoseconds, 0, 0, uint32(e.Mode), 0, 0, uint32(e.Size)} {
			index = binary.BigEndian.AppendUint32(index, field)
		}
		index = binary.BigEndian.AppendUint16(append(index, e.ID...), uint16(min(len(e.Path), longestName)))
		index = append(index, e.Path...)
		index = append(index, make([]byte, 8-(len(index)-start)%8)...)
	}
	sum := f.New()
	sum.Write(index)
	return sum.Sum(index)
}
