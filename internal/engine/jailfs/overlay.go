package jailfs

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// lowerInfo returns what the lower directory shows at rel, or nil.
func (m *mount) lowerInfo(rel string) fs.FileInfo {
	if m.lower == nil || m.isHidden(rel) {
		return nil
	}
	info, _ := m.lower.Lstat(rel) // nil if nothing is there
	return info
}

// isHidden reports whether rel, or a directory above it, has been hidden.
func (m *mount) isHidden(rel string) bool {
	for ; rel != "."; rel = path.Dir(rel) {
		if m.hidden[rel] {
			return true
		}
	}
	return false
}

// source returns the directory, upper or lower, that holds the entry.
func (p location) source() *os.Root {
	if p.isLower {
		return p.lower
	}
	return p.Root
}

// A side is one of the two directories that a listing reads.
type side struct {
	*os.File
	isLower bool
}

func closeSides(sides []side) {
	for _, s := range sides {
		s.Close()
	}
}

// openSides opens the directory rel on each side that has it. The lower side comes first, so that an entry
// which is copied up during the listing is not missed.
func (m *mount) openSides(rel string) (sides []side, _ error) {
	roots := []*os.Root{m.Root}
	if info := m.lowerInfo(rel); info != nil && info.IsDir() {
		roots = []*os.Root{m.lower, m.Root}
	}
	for _, root := range roots {
		if dir, err := root.Open(rel); err == nil {
			sides = append(sides, side{dir, root == m.lower})
		} else if !errors.Is(err, fs.ErrNotExist) {
			closeSides(sides)
			return nil, fileops.Cause(err)
		}
	}
	return sides, nil
}

// readSides reads up to n entries, or all if n is not positive, and closes each side that it finishes. It
// buffers no entries, since a guest may hold many listings open.
func (m *mount) readSides(rel string, sides []side, n int) (entries []fs.DirEntry, left []side, _ error) {
	for len(sides) > 0 && (n <= 0 || len(entries) < n) { // wazero takes fewer than n for the end
		found, err := sides[0].ReadDir(n - len(entries))
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, sides, fileops.Cause(err)
		}
		for _, entry := range found {
			name := tree.Join(rel, entry.Name())
			// A name that both sides have is listed by the lower side.
			if sides[0].isLower && !m.hidden[name] || !sides[0].isLower && m.lowerInfo(name) == nil {
				entries = append(entries, entry)
			}
		}
		if err != nil || n <= 0 {
			sides[0].Close()
			sides = sides[1:]
		}
	}
	return entries, sides, nil
}

// list returns up to n entries of a directory, or all if n is not positive.
func (m *mount) list(rel string, n int) ([]fs.DirEntry, error) {
	sides, err := m.openSides(rel)
	if err != nil {
		return nil, err
	}
	entries, sides, err := m.readSides(rel, sides, n)
	closeSides(sides)
	return entries, err
}

// checkEmpty returns ENOTEMPTY if p is a directory with entries on either side. Without a lower directory, the
// host's own system call makes the check.
func (p location) checkEmpty() error {
	if p.lower == nil || !p.info.IsDir() {
		return nil
	}
	entries, err := p.list(p.rel, 1)
	if len(entries) > 0 {
		return syscall.ENOTEMPTY
	}
	return err
}
