package gitrepo

import (
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"hash"
	"io/fs"
	"strings"
	"time"
)

// A Format is the hash that names objects.
type Format string

// The formats.
const (
	SHA1   Format = "sha1"
	SHA256 Format = "sha256"
)

// New starts a hash. An object's id is that of its [Header] and its contents.
func (f Format) New() hash.Hash {
	if f == SHA256 {
		return sha256.New()
	}
	return sha1.New()
}

func (f Format) size() int { return f.New().Size() }

// Header is what comes before an object's contents.
func Header(kind string, size int64) []byte { return fmt.Appendf(nil, "%s %d\x00", kind, size) }

// BlobID returns the bytes of the id of a file with these contents.
func (f Format) BlobID(contents []byte) string { return f.objectID("blob", contents) }

func (f Format) objectID(kind string, contents []byte) string {
	sum := f.New()
	sum.Write(Header(kind, int64(len(contents))))
	sum.Write(contents)
	return string(sum.Sum(nil))
}

// A Mode is all that git keeps of a file's type and permissions.
type Mode uint32

// The modes.
const (
	Regular    Mode = 0o100644
	Executable Mode = 0o100755
	Link       Mode = 0o120000
	Submodule  Mode = 0o160000
	directory  Mode = 0o40000
)

// ModeOf returns git's mode for a regular file or a link.
func ModeOf(mode fs.FileMode) Mode {
	switch {
	case mode&fs.ModeSymlink != 0:
		return Link
	case mode&0o100 != 0:
		return Executable
	}
	return Regular
}

// An Entry is one file of a commit.
type Entry struct {
	Path    string
	Mode    Mode
	ID      []byte
	Size    int64
	ModTime time.Time
	// Skip is the bit "skip-worktree", with which git takes the file for unchanged, even if it is absent.
	Skip bool
}

// A Putter stores an object, and returns its id.
type Putter func(kind string, contents []byte) ([]byte, error)

// writeTree stores the tree of one directory and those below it, and returns the tree's id. The entries are
// sorted, and the first skip bytes of each path name the directory.
func writeTree(entries []Entry, skip int, put Putter) (_ []byte, err error) {
	var list []byte
	for len(entries) > 0 {
		e := entries[0]
		count := 1
		name, _, isDir := strings.Cut(e.Path[skip:], "/")
		if isDir {
			prefix := e.Path[:skip+len(name)+1]
			for count < len(entries) && strings.HasPrefix(entries[count].Path, prefix) {
				count++
			}
			e.Mode = directory
			if e.ID, err = writeTree(entries[:count], len(prefix), put); err != nil {
				return nil, err
			}
		}
		list = fmt.Appendf(list, "%o %s\x00%s", e.Mode, name, e.ID)
		entries = entries[count:]
	}
	return put("tree", list)
}
