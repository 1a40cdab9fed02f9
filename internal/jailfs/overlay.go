package jailfs

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/internal/fileops"
	"github.com/sandbox/sandbox/internal/tree"
)

// A layer may lie over a directory that never changes. An entry is copied up from
// there when it is first changed, and a name that is removed is marked as hidden.

// below returns what the lower directory shows at rel, or nil.
func (m *mount) below(rel string) fs.FileInfo {
	if m.lower == nil || m.isHidden(rel) {
		return nil
	}
	info, _ := m.lower.Lstat(rel) // nil if it is not there
	return info
}

func (m *mount) isHidden(rel string) bool {
	for ; rel != "."; rel = path.Dir(rel) {
		if m.hidden[rel] {
			return true
		}
	}
	return false
}

func (m *mount) hide(rel string) {
	if m.below(rel) != nil {
		m.hidden[rel] = true
	}
}

// source is the directory in which the entry is.
func (p place) source() *os.Root {
	if p.isLower {
		return p.lower
	}
	return p.Root
}

// list returns a directory's entries from both sides.
func (m *mount) list(rel string) (entries []fs.DirEntry, _ error) {
	sides := []*os.Root{m.Root}
	if info := m.below(rel); info != nil && info.IsDir() {
		sides = append(sides, m.lower)
	}
	seen := map[string]bool{}
	for _, side := range sides {
		dir, err := side.Open(rel)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, fileops.Cause(err)
		}
		found, err := dir.ReadDir(-1)
		if dir.Close(); err != nil {
			return nil, fileops.Cause(err)
		}
		for _, entry := range found {
			if !seen[entry.Name()] && (side == m.Root || !m.hidden[tree.Join(rel, entry.Name())]) {
				seen[entry.Name()], entries = true, append(entries, entry)
			}
		}
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, nil
}

// checkEmpty does for both sides of a directory what the host's system does for one.
func (p place) checkEmpty() error {
	if p.lower == nil || !p.info.IsDir() {
		return nil
	}
	entries, err := p.list(p.rel)
	if len(entries) > 0 {
		return syscall.ENOTEMPTY
	}
	return err
}

// copyUp makes sure that the upper directory has rel.
func (fsys *FS) copyUp(m *mount, rel string) error {
	if m.lower == nil {
		return nil
	}
	if _, err := m.Lstat(rel); err == nil {
		return nil
	}
	info, dir := m.below(rel), path.Dir(rel)
	if info == nil {
		return syscall.ENOENT
	}
	if err := fsys.copyUp(m, dir); err != nil {
		return err
	}
	parent, err := m.Lstat(dir)
	if err != nil {
		return fileops.Cause(err)
	}
	cost := int64(entryCost)
	if info.Mode().IsRegular() {
		cost += info.Size()
	}
	if err := fsys.charge(m, cost); err != nil {
		return err
	}
	if err = m.Chmod(dir, parent.Mode()|0o700); err == nil {
		err = m.duplicate(rel, info)
	}
	if err != nil {
		_ = m.Remove(rel) // it may not have come to that
		fsys.refund(m, cost)
	}
	return fileops.Cause(cmp.Or(err, m.imitate(dir, parent)))
}

func (m *mount) duplicate(rel string, info fs.FileInfo) (err error) {
	switch info.Mode().Type() {
	case fs.ModeSymlink:
		target, err := m.lower.Readlink(rel)
		return cmp.Or(err, m.Symlink(target, rel))
	case fs.ModeDir:
		err = m.Mkdir(rel, 0o700)
	case 0:
		err = m.copyFile(rel)
	default:
		return fileops.ErrNotRegular
	}
	if err != nil {
		return err
	}
	return m.imitate(rel, info)
}

func (m *mount) imitate(rel string, info fs.FileInfo) error {
	return cmp.Or(m.Chmod(rel, info.Mode()&fileops.ModeBits), m.Chtimes(rel, info.ModTime(), info.ModTime()))
}

func (m *mount) copyFile(rel string) error {
	from, err := m.lower.Open(rel)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := m.OpenFile(rel, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	return cmp.Or(err, to.Close())
}

// copyUpAll is for an entry that is about to move.
func (fsys *FS) copyUpAll(m *mount, rel string) error {
	if err := fsys.copyUp(m, rel); err != nil {
		return err
	}
	if info := m.below(rel); info == nil || !info.IsDir() {
		return nil
	}
	entries, err := m.list(rel)
	for _, entry := range entries {
		if err == nil {
			err = fsys.copyUpAll(m, tree.Join(rel, entry.Name()))
		}
	}
	return err
}

// raise returns a place as it is once it has been copied up.
func (fsys *FS) raise(p place) (_ place, err error) {
	if !p.isLower {
		return p, nil
	}
	if err := fsys.copyUp(p.mount, p.rel); err != nil {
		return p, err
	}
	p.info, err = p.Lstat(p.rel)
	p.isLower = false
	return p, fileops.Cause(err)
}
