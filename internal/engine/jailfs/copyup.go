package jailfs

import (
	"cmp"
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

// copyUpLocked makes sure that the upper directory has rel.
func (fsys *FS) copyUpLocked(m *mount, rel string) error { return fsys.copyUpAsLocked(m, rel, false) }

// copyUpAsLocked is copyUpLocked. If empty is set, a file may be copied without its contents, since it is about
// to be truncated.
func (fsys *FS) copyUpAsLocked(m *mount, rel string, empty bool) error {
	if m.lower == nil {
		return nil
	}
	if _, err := m.Lstat(rel); err == nil {
		return nil
	}
	info := m.lowerInfo(rel)
	if info == nil {
		return syscall.ENOENT
	}
	others, err := m.otherNamesLocked(rel, info)
	if err != nil {
		return err
	}
	cost := int64(entryCost)
	if info.Mode().IsRegular() && !empty {
		cost += info.Size()
	}
	// A file with other names is copied whole, so that a failure to link one of them has changed nothing.
	if len(others) > 0 && empty {
		return fsys.copyUpAsLocked(m, rel, false)
	}
	err = fsys.addCopyLocked(m, rel, cost, func(draft string) error { return fsys.duplicate(m, rel, draft, info, empty) })
	if err != nil {
		return err
	}
	if err := fsys.linkCopyLocked(m, rel, others, cost); err != nil {
		return err
	}
	return fileops.Cause(fsys.reopenCopiedLocked(m, rel, info))
}

// addCopyLocked charges cost, has create make a draft beside rel, and renames the draft to rel. No save
// includes a draft, so a crash never leaves a partial copy in the file's place.
func (fsys *FS) addCopyLocked(m *mount, rel string, cost int64, create func(draft string) error) error {
	dir := path.Dir(rel)
	if err := fsys.copyUpLocked(m, dir); err != nil {
		return err
	}
	parent, err := m.Lstat(dir)
	if err != nil {
		return fileops.Cause(err)
	}
	if err := fsys.chargeLocked(m, cost); err != nil {
		return err
	}
	draft := tree.Join(dir, fileops.DraftName())
	copyErr := m.installDraft(draft, rel, parent, create)
	if copyErr != nil {
		_ = m.Remove(draft) // the draft may not have been made
		fsys.refundLocked(m, cost)
	}
	m.generation++
	// A copy-up must not show as a change to the directory.
	restoreErr := m.copyMetadata(dir, parent)
	return fileops.Cause(cmp.Or(copyErr, restoreErr))
}

// installDraft makes the directory that parent describes writable, creates draft there, and renames draft to rel.
func (m *mount) installDraft(draft, rel string, parent fs.FileInfo, create func(draft string) error) error {
	if err := m.Chmod(path.Dir(rel), parent.Mode()|0o700); err != nil {
		return err
	}
	if err := create(draft); err != nil {
		return err
	}
	return m.Rename(draft, rel)
}

// reopenCopiedLocked moves the files that are open on a lower entry to its new copy, so that they see what is
// written. It tries every file, and returns the first error.
func (fsys *FS) reopenCopiedLocked(m *mount, rel string, lower fs.FileInfo) (err error) {
	for file := range fsys.open {
		if file.mount == m && os.SameFile(file.identity, lower) {
			reopenErr := file.reopenLocked(rel)
			err = cmp.Or(err, reopenErr)
		}
	}
	return err
}

// reopenLocked replaces f.host with the upper directory's file at rel, at the same offset.
func (f *File) reopenLocked(rel string) error {
	f.hostMu.Lock()
	defer f.hostMu.Unlock()
	host, err := f.mount.Open(rel)
	if err != nil {
		return err
	}
	identity, err := host.Stat()
	if err != nil {
		host.Close()
		return err
	}
	if !identity.IsDir() {
		if err := copyOffset(host, f.host); err != nil {
			host.Close()
			return err
		}
	}
	old := f.host
	f.host = host
	f.identity = identity
	return old.Close()
}

// copyOffset seeks to where from is.
func copyOffset(to, from *os.File) error {
	offset, err := from.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	_, err = to.Seek(offset, io.SeekStart)
	return err
}

// duplicate copies the lower directory's entry rel, which info describes, to the name as in the upper directory.
func (fsys *FS) duplicate(m *mount, rel, as string, info fs.FileInfo, empty bool) (err error) {
	switch info.Mode().Type() {
	case fs.ModeSymlink:
		target, err := m.lower.Readlink(rel)
		if err != nil {
			return err
		}
		return m.Symlink(target, as)
	case fs.ModeDir:
		err = m.Mkdir(as, 0o700)
	case 0:
		if empty {
			if err := m.WriteFile(as, nil, 0o600); err != nil {
				return err
			}
			return m.Chmod(as, info.Mode()&fileops.ModeBits)
		}
		err = m.copyFile(rel, as, fsys.needsSync())
	case fs.ModeNamedPipe, fs.ModeSocket:
		// A Linux guest may have left a FIFO or a socket in a volume. This guest cannot open it, but can move it.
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
	return m.copyMetadata(as, info)
}

// copyMetadata gives the upper directory's entry rel the mode and modification time of info. It tries both.
func (m *mount) copyMetadata(rel string, info fs.FileInfo) error {
	modeErr := m.Chmod(rel, info.Mode()&fileops.ModeBits)
	timeErr := m.Chtimes(rel, info.ModTime(), info.ModTime())
	return cmp.Or(modeErr, timeErr)
}

// copyFile copies the contents of a lower file. A durable copy is synced, or a power cut could leave an empty
// file over a saved file.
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
	if _, err := io.Copy(to, from); err != nil {
		to.Close()
		return err
	}
	if durable {
		if err := to.Sync(); err != nil {
			to.Close()
			return err
		}
	}
	return to.Close()
}

// copyUpAllLocked copies up an entry and everything below it, before the entry is moved.
func (fsys *FS) copyUpAllLocked(m *mount, rel string) error {
	if err := fsys.copyUpLocked(m, rel); err != nil {
		return err
	}
	if info := m.lowerInfo(rel); info == nil || !info.IsDir() {
		return nil
	}
	entries, err := m.list(rel, -1)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := fsys.copyUpAllLocked(m, tree.Join(rel, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

// copyUpLocationLocked copies up the entry at p, and returns the location of the copy.
func (fsys *FS) copyUpLocationLocked(p location, empty bool) (_ location, err error) {
	if !p.isLower {
		return p, nil
	}
	if err := fsys.copyUpAsLocked(p.mount, p.rel, empty); err != nil {
		return p, err
	}
	p.info, err = p.Lstat(p.rel)
	p.isLower = false
	return p, fileops.Cause(err)
}
