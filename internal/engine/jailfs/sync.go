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

// KeepWhile makes the layers skip every sync for as long as there is no file at mark, since nothing would read
// them after a power cut. It must be called before fsys is used.
func (fsys *FS) KeepWhile(mark string) { fsys.keepMark = mark }

// needsSync reports whether the layers must outlast a power cut. See [FS.KeepWhile].
func (fsys *FS) needsSync() bool {
	if fsys.keepMark == "" {
		return true
	}
	_, err := os.Lstat(fsys.keepMark)
	return !errors.Is(err, fs.ErrNotExist)
}

// Sync makes the file's contents outlast a power cut. In a layer it does the same for the file's name, and for every
// removal so far.
func (f *File) Sync() error {
	if f.mount.private && !f.fsys.needsSync() {
		return nil
	}
	if err := f.syncContents(); err != nil {
		return f.convertError(err)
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
		return nil // Windows flushes only through a handle that may write
	}
	f.hostMu.RLock()
	defer f.hostMu.RUnlock()
	return f.host.Sync()
}

// syncNames makes durable the names in dir, the names that lead to dir, and the journal.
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

// syncEntry syncs a file or a directory, if the upper directory has it.
func (m *mount) syncEntry(rel string) error {
	if runtime.GOOS == "windows" {
		return nil // Windows cannot sync through a read-only handle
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

// hideLocked stops the lower directory's entry at rel from showing.
func (m *mount) hideLocked(rel string) error {
	info := m.lowerInfo(rel)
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

// hideBeforeRemovalLocked hides the lower entry under an entry that is about to be removed or moved. Hiding
// comes first, or a crash could uncover an older file.
func (fsys *FS) hideBeforeRemovalLocked(p location) error {
	coversFile := !p.isLower && !p.info.IsDir() && p.lowerInfo(p.rel) != nil
	if err := p.hideLocked(p.rel); err != nil {
		return err
	}
	if coversFile && fsys.needsSync() {
		return p.syncNames(".")
	}
	return nil
}

// prepareMoveLocked does the syncing and hiding that must come before from, which has been copied up whole, is
// renamed to to.
func (fsys *FS) prepareMoveLocked(from, to location) error {
	if !fsys.needsSync() {
		return from.hideLocked(from.rel)
	}
	// A file that replaces a saved file must have its contents on the disk first.
	if from.info.Mode().IsRegular() && to.lowerInfo(to.rel) != nil {
		if err := from.syncEntry(from.rel); err != nil {
			return err
		}
	}
	if from.lowerInfo(from.rel) == nil {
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
	return fsys.hideBeforeRemovalLocked(from)
}

// hideReplacedLocked hides the lower entry under an entry that has just been moved to p. It first makes the
// move durable.
func (fsys *FS) hideReplacedLocked(p location) error {
	if p.lowerInfo(p.rel) != nil && fsys.needsSync() {
		if err := p.syncNames(path.Dir(p.rel)); err != nil {
			return err
		}
	}
	return p.hideLocked(p.rel)
}
