package jailfs

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"syscall"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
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

// source is the directory in which the entry is.
func (p place) source() *os.Root {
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

// openSides has the lower first, so that an entry which is copied up meanwhile is not missed.
func (m *mount) openSides(rel string) (sides []side, _ error) {
	roots := []*os.Root{m.Root}
	if info := m.below(rel); info != nil && info.IsDir() {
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

// readSides reads up to n entries, or all if n is not positive, and closes each side
// that it finishes. It keeps none, since a guest may hold many listings open.
func (m *mount) readSides(rel string, sides []side, n int) (entries []fs.DirEntry, left []side, _ error) {
	for len(sides) > 0 && (n <= 0 || len(entries) < n) { // wazero takes fewer than n for the end
		found, err := sides[0].ReadDir(n - len(entries))
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, sides, fileops.Cause(err)
		}
		for _, entry := range found {
			if name := tree.Join(rel, entry.Name()); sides[0].isLower && !m.hidden[name] || !sides[0].isLower && m.below(name) == nil {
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

func (m *mount) list(rel string, n int) ([]fs.DirEntry, error) {
	sides, err := m.openSides(rel)
	if err != nil {
		return nil, err
	}
	entries, sides, err := m.readSides(rel, sides, n)
	closeSides(sides)
	return entries, err
}

// checkEmpty does for both sides of a directory what the host's system does for one.
func (p place) checkEmpty() error {
	if p.lower == nil || !p.info.IsDir() {
		return nil
	}
	entries, err := p.list(p.rel, 1)
	if len(entries) > 0 {
		return syscall.ENOTEMPTY
	}
	return err
}

// copyUp makes sure that the upper directory has rel.
func (fsys *FS) copyUp(m *mount, rel string) error { return fsys.copyUpAs(m, rel, false) }

func (fsys *FS) copyUpAs(m *mount, rel string, empty bool) error {
	if m.lower == nil {
		return nil
	}
	if _, err := m.Lstat(rel); err == nil {
		return nil
	}
	info := m.below(rel)
	if info == nil {
		return syscall.ENOENT
	}
	others, err := m.otherNames(rel, info)
	if err != nil {
		return err
	}
	cost := int64(entryCost)
	if info.Mode().IsRegular() && !empty {
		cost += info.Size()
	}
	// A file with other names is copied whole, so that a failure to link one of them has changed nothing.
	if len(others) > 0 && empty {
		return fsys.copyUpAs(m, rel, false)
	}
	err = fsys.addCopy(m, rel, cost, func(draft string) error { return fsys.duplicate(m, rel, draft, info, empty) })
	if err != nil {
		return err
	}
	if err := fsys.linkUp(m, rel, others, cost); err != nil {
		return err
	}
	return fileops.Cause(fsys.followUp(m, rel, info))
}

// addCopy gives the upper directory the name rel, of what create makes as a draft beside it. The draft is in no save,
// so a crash leaves no part of a file for the file.
func (fsys *FS) addCopy(m *mount, rel string, cost int64, create func(draft string) error) error {
	dir := path.Dir(rel)
	if err := fsys.copyUp(m, dir); err != nil {
		return err
	}
	parent, err := m.Lstat(dir)
	if err != nil {
		return fileops.Cause(err)
	}
	if err := fsys.charge(m, cost); err != nil {
		return err
	}
	draft := tree.Join(dir, fileops.DraftName())
	if err = m.Chmod(dir, parent.Mode()|0o700); err == nil {
		err = create(draft)
	}
	if err == nil {
		err = m.Rename(draft, rel)
	}
	if err != nil {
		_ = m.Remove(draft) // it may not have come to that
		fsys.refund(m, cost)
	}
	m.generation++
	return fileops.Cause(cmp.Or(err, m.imitate(dir, parent)))
}

// followUp moves the files that are open on a lower entry to its new copy, so that they see what is written.
func (fsys *FS) followUp(m *mount, rel string, lower fs.FileInfo) (err error) {
	for file := range fsys.open {
		if file.mount == m && os.SameFile(file.identity, lower) {
			err = cmp.Or(err, file.reopen(rel))
		}
	}
	return err
}

func (f *File) reopen(rel string) error {
	f.swapping.Lock()
	defer f.swapping.Unlock()
	host, err := f.mount.Open(rel)
	if err != nil {
		return err
	}
	identity, err := host.Stat()
	if err == nil && !identity.IsDir() {
		var offset int64
		if offset, err = f.host.Seek(0, io.SeekCurrent); err == nil {
			_, err = host.Seek(offset, io.SeekStart)
		}
	}
	if err == nil {
		f.host, f.identity, host = host, identity, f.host
	}
	return cmp.Or(err, host.Close())
}

func (fsys *FS) duplicate(m *mount, rel, as string, info fs.FileInfo, empty bool) (err error) {
	switch info.Mode().Type() {
	case fs.ModeSymlink:
		target, err := m.lower.Readlink(rel)
		return cmp.Or(err, m.Symlink(target, as))
	case fs.ModeDir:
		err = m.Mkdir(as, 0o700)
	case 0:
		if empty {
			return cmp.Or(m.WriteFile(as, nil, 0o600), m.Chmod(as, info.Mode()&fileops.ModeBits))
		}
		err = m.copyFile(rel, as, fsys.isKept())
	case fs.ModeNamedPipe, fs.ModeSocket:
		// A guest cannot open one that a Linux guest has left in a volume, but it can move it.
		dir := filepath.Join(m.Name(), filepath.FromSlash(path.Dir(as)))
		return tree.Extract(dir, tree.ExtractOptions{}, func(w provider.TreeWriter) error {
			return w.Entry(provider.Entry{Path: path.Base(as), Mode: info.Mode(), ModTime: info.ModTime()})
		})
	default:
		return fileops.ErrNotRegular
	}
	if err != nil {
		return err
	}
	return m.imitate(as, info)
}

func (m *mount) imitate(rel string, info fs.FileInfo) error {
	return cmp.Or(m.Chmod(rel, info.Mode()&fileops.ModeBits), m.Chtimes(rel, info.ModTime(), info.ModTime()))
}

// copyFile syncs the copy if it is to be durable, or a power cut could leave an empty file over a saved one.
func (m *mount) copyFile(rel, as string, durable bool) error {
	from, err := m.lower.Open(rel)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := m.OpenFile(as, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	if err == nil && durable {
		err = to.Sync()
	}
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
	entries, err := m.list(rel, -1)
	for _, entry := range entries {
		if err == nil {
			err = fsys.copyUpAll(m, tree.Join(rel, entry.Name()))
		}
	}
	return err
}

// raise returns a place as it is once it has been copied up.
func (fsys *FS) raise(p place, empty bool) (_ place, err error) {
	if !p.isLower {
		return p, nil
	}
	if err := fsys.copyUpAs(p.mount, p.rel, empty); err != nil {
		return p, err
	}
	p.info, err = p.Lstat(p.rel)
	p.isLower = false
	return p, fileops.Cause(err)
}
