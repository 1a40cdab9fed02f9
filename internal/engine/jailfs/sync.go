package jailfs

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A power cut may undo any of a layer's changes that were not synced, in any order. This file syncs what the guest
// asks for, and orders the other changes so that a file which was already saved is never lost to one.

// KeepWhile spares the layers every sync for as long as there is no file at mark, since nothing would read them
// after a power cut. It must be called before fsys is used.
func (fsys *FS) KeepWhile(mark string) { fsys.keepMark = mark }

func (fsys *FS) isKept() bool {
	if fsys.keepMark == "" {
		return true
	}
	_, err := os.Lstat(fsys.keepMark)
	return !errors.Is(err, fs.ErrNotExist)
}

// Sync makes the file's contents outlast a power cut. In a layer it does the same for the file's name, and for every
// removal so far.
func (f *File) Sync() error {
	if f.mount.private && !f.fsys.isKept() {
		return nil
	}
	if err := f.syncContents(); err != nil {
		return f.explain(err)
	}
	if !f.mount.private {
		return nil
	}
	f.fsys.mu.Lock()
	defer f.fsys.mu.Unlock()
	if f.fsys.closed != nil {
		return f.fsys.closed
	}
	if f.syncedAt == f.mount.generation {
		return nil
	}
	if err := f.mount.syncNames(path.Dir(f.relLocked())); err != nil {
		return err
	}
	f.syncedAt = f.mount.generation
	return nil
}

func (f *File) syncContents() error {
	if runtime.GOOS == "windows" && !f.isWritable {
		return nil // it flushes only through a handle that may write
	}
	f.swapping.RLock()
	defer f.swapping.RUnlock()
	return f.host.Sync()
}

// syncNames makes durable the names in dir, those that lead to it from the layer's own, and the journal.
func (m *mount) syncNames(dir string) error {
	for ; dir != "."; dir = path.Dir(dir) {
		if err := m.syncEntry(dir); err != nil {
			return err
		}
	}
	if err := m.syncEntry("."); err != nil {
		return err
	}
	if err := m.journal.sync(); err != nil {
		return fileops.Cause(err)
	}
	return fileops.Cause(hostfs.SyncDir(filepath.Dir(m.Name())))
}

// syncEntry syncs a file or a directory of the upper directory, if that has it.
func (m *mount) syncEntry(rel string) error {
	if runtime.GOOS == "windows" {
		return nil // it has no way to ask
	}
	file, err := m.OpenFile(rel, os.O_RDONLY|fileops.NonBlock, 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	if err != nil {
		return fileops.Cause(err)
	}
	defer file.Close()
	return fileops.Cause(file.Sync())
}

// syncDirectories syncs each directory at or under rel.
func (m *mount) syncDirectories(rel string) error {
	if err := m.syncEntry(rel); err != nil {
		return err
	}
	entries, err := m.list(rel, -1)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		if err := m.syncDirectories(path.Join(rel, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

// hide stops the lower directory's entry at rel from showing.
func (m *mount) hide(rel string) error {
	info := m.below(rel)
	if info == nil {
		return nil
	}
	if err := m.journal.add(hiddenRecord, rel); err != nil {
		return err
	}
	m.hidden[rel] = true
	m.generation++
	m.links.noteHidden(info)
	return nil
}

// hideBeforeLeaving hides what lies under an entry that is about to be removed or moved. That comes first, or a
// crash could uncover an older file.
func (fsys *FS) hideBeforeLeaving(p place) error {
	coversFile := !p.isLower && !p.info.IsDir() && p.below(p.rel) != nil
	if err := p.hide(p.rel); err != nil {
		return err
	}
	if coversFile && fsys.isKept() {
		return p.syncNames(".")
	}
	return nil
}

// prepareMove is the last step before from, which has been copied up whole, is renamed to to.
func (fsys *FS) prepareMove(from, to place) error {
	if !fsys.isKept() {
		return from.hide(from.rel)
	}
	// What replaces a saved file must have its contents.
	if from.info.Mode().IsRegular() && to.below(to.rel) != nil {
		if err := from.syncEntry(from.rel); err != nil {
			return err
		}
	}
	if from.below(from.rel) == nil {
		return nil
	}
	// The copy must have its names before the original is hidden.
	if from.info.IsDir() {
		if err := from.syncDirectories(from.rel); err != nil {
			return err
		}
	}
	if err := from.syncNames(path.Dir(from.rel)); err != nil {
		return err
	}
	return fsys.hideBeforeLeaving(from)
}

// hideReplaced hides what lies under an entry that has just been moved to p, once the move cannot be undone.
func (fsys *FS) hideReplaced(p place) error {
	if p.below(p.rel) != nil && fsys.isKept() {
		if err := p.syncNames(path.Dir(p.rel)); err != nil {
			return err
		}
	}
	return p.hide(p.rel)
}
