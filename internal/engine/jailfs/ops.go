package jailfs

import (
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// privileged holds the mode bits that the guest may neither set nor alter a file with in a bind, since its
// changes are made with the host process's authority.
const privileged = fs.ModeSetuid | fs.ModeSetgid

func (fsys *FS) isPrivileged(p location, mode fs.FileMode) bool {
	return !p.private && !mode.IsDir() && mode&privileged != 0
}

func (p location) readlink() (string, error) {
	target, err := p.source().Readlink(p.rel)
	return filepath.ToSlash(target), fileops.Cause(err)
}

// Stat implements [fileops.FS].
func (fsys *FS) Stat(name string) (fs.FileInfo, error) { return fsys.stat(name, true) }

// Lstat implements [fileops.FS].
func (fsys *FS) Lstat(name string) (fs.FileInfo, error) { return fsys.stat(name, false) }

func (fsys *FS) stat(name string, follow bool) (fs.FileInfo, error) {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	p, err := fsys.findLocked(name, follow)
	return p.info, err
}

// Readlink implements [fileops.FS].
func (fsys *FS) Readlink(name string) (string, error) {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	p, err := fsys.findLocked(name, false)
	if err != nil {
		return "", err
	}
	return p.readlink()
}

// Mkdir implements [fileops.FS].
func (fsys *FS) Mkdir(name string, perm fs.FileMode) error {
	return fsys.createAt(name, func(p location) error { return p.chownCreated(p.Mkdir(p.rel, perm.Perm())) })
}

// Symlink implements [fileops.FS].
func (fsys *FS) Symlink(target, name string) error {
	return fsys.createAt(name, func(p location) error { return p.chownCreated(p.Symlink(target, p.rel)) })
}

// Link implements [fileops.FS].
func (fsys *FS) Link(target, name string) error {
	return fsys.createAt(name, func(p location) error {
		old, err := fsys.findLocked(target, false)
		switch {
		case err != nil:
			return err
		case old.mount != p.mount:
			return syscall.EXDEV
		case fsys.isPrivileged(old, old.info.Mode()), old.info.Mode()&fs.ModeDevice != 0:
			return syscall.EPERM
		case runtime.GOOS == "windows":
			return syscall.ENOTSUP // the quota needs a count of links, which Lstat does not give there
		}
		if err := fsys.copyUpLocked(old.mount, old.rel); err != nil {
			return err
		}
		return p.Link(old.rel, p.rel)
	})
}

// createAt resolves name and calls createLocked.
func (fsys *FS) createAt(name string, create func(location) error) error {
	fsys.lockToChange()
	defer fsys.mu.Unlock()
	p, err := fsys.resolveLocked(name, false)
	if err != nil {
		return err
	}
	return fsys.createLocked(p, create)
}

// createLocked charges for a new entry at p, and has create make the entry in the upper directory.
func (fsys *FS) createLocked(p location, create func(location) error) error {
	switch {
	case p.info != nil:
		return syscall.EEXIST
	case !p.writable:
		return syscall.EROFS
	}
	if err := fsys.copyUpLocked(p.mount, path.Dir(p.rel)); err != nil {
		return err
	}
	if err := fsys.chargeLocked(p.mount, entryCost); err != nil {
		return err
	}
	if err := create(p); err != nil {
		fsys.refundLocked(p.mount, entryCost)
		return fileops.Cause(err)
	}
	p.generation++
	fsys.notifyLocked(p.guest, provider.FileCreated)
	return nil
}

// chownCreated takes the result of creating the entry at p, and returns it. After a success it gives the entry
// to the mount's owner.
func (p location) chownCreated(err error) error {
	if err == nil && p.owner != nil {
		_ = p.Lchown(p.rel, p.owner.uid, p.owner.gid) // not every filesystem has owners
	}
	return err
}

// change runs an operation on an entry that exists and may be written.
func (fsys *FS) change(name string, follow bool, run func(location) error) error {
	fsys.lockToChange()
	defer fsys.mu.Unlock()
	p, err := fsys.findLocked(name, follow)
	if err != nil {
		return err
	}
	if !p.writable {
		return syscall.EROFS
	}
	return fileops.Cause(run(p))
}

// holdsMountLocked reports whether p is a mount point, or has one below it.
func (fsys *FS) holdsMountLocked(p location) bool {
	return p.rel == "." || slices.ContainsFunc(fsys.mounts, func(m *mount) bool { return tree.Within(p.guest, m.at) })
}

// Remove implements [fileops.FS].
func (fsys *FS) Remove(name string) error { return fsys.change(name, false, fsys.removeLocked) }

// removeLocked removes a file, a link or an empty directory.
func (fsys *FS) removeLocked(p location) error {
	if fsys.holdsMountLocked(p) {
		return syscall.EBUSY
	}
	if err := p.checkEmpty(); err != nil {
		return err
	}
	if err := fsys.copyUpLocked(p.mount, path.Dir(p.rel)); err != nil {
		return err
	}
	if err := fsys.hideBeforeRemovalLocked(p); err != nil {
		return err
	}
	p.generation++
	if !p.isLower {
		if err := p.Remove(p.rel); err != nil {
			return err
		}
		fsys.noteUnlinkedLocked(p)
	}
	fsys.notifyLocked(p.guest, provider.FileRemoved)
	return nil
}

// Rename implements [fileops.FS].
func (fsys *FS) Rename(from, to string) error { return fsys.rename(from, to, false) }

// Replace is POSIX's rename: unlike in package os, a directory may replace an empty directory.
func (fsys *FS) Replace(from, to string) error { return fsys.rename(from, to, true) }

// removeTargetDirLocked removes the directory at p, if old may be renamed over it.
func (fsys *FS) removeTargetDirLocked(p, old location) error {
	switch {
	case !old.info.IsDir():
		return syscall.EISDIR
	case tree.Within(old.guest, p.guest):
		return syscall.EINVAL
	}
	if err := p.checkEmpty(); err != nil {
		return err
	}
	if err := fsys.copyUpAllLocked(old.mount, old.rel); err != nil { // before the removal, since the copy may not fit
		return err
	}
	return fsys.removeLocked(p)
}

// rename implements Rename and Replace. The source is copied up whole, and then renamed in the upper directory.
func (fsys *FS) rename(from, to string, replacesDir bool) error {
	return fsys.change(from, false, func(old location) error {
		p, err := fsys.resolveLocked(to, false)
		switch {
		case err != nil:
			return err
		case fsys.holdsMountLocked(old), fsys.holdsMountLocked(p):
			return syscall.EBUSY
		case p.mount != old.mount:
			return syscall.EXDEV
		case p.info != nil && os.SameFile(old.info, p.info):
			return nil
		case replacesDir && p.info != nil && p.info.IsDir():
			if err := fsys.removeTargetDirLocked(p, old); err != nil {
				return err
			}
			p.info = nil
			p.isLower = false
		case p.isLower && p.info.IsDir():
			return syscall.EEXIST // as package os says of any directory
		case p.isLower && old.info.IsDir():
			return syscall.ENOTDIR
		}
		if err := fsys.copyUpAllLocked(old.mount, old.rel); err != nil {
			return err
		}
		if err := fsys.copyUpLocked(p.mount, path.Dir(p.rel)); err != nil {
			return err
		}
		if p.info != nil {
			if err := p.checkEmpty(); err != nil {
				return err
			}
		}
		if err := fsys.prepareMoveLocked(old, p); err != nil {
			return err
		}
		if err := p.Rename(old.rel, p.rel); err != nil {
			return err
		}
		p.generation++
		if p.info != nil && !p.isLower {
			fsys.noteUnlinkedLocked(p)
		}
		defer fsys.noteMovedLocked(old.guest, p.guest)
		return fsys.hideReplacedLocked(p)
	})
}

// Chmod implements [fileops.FS].
func (fsys *FS) Chmod(name string, mode fs.FileMode) error {
	return fsys.change(name, true, func(p location) error {
		if fsys.isPrivileged(p, mode|p.info.Mode()) || p.info.Mode()&fs.ModeDevice != 0 {
			return syscall.EPERM
		}
		if err := fsys.copyUpLocked(p.mount, p.rel); err != nil {
			return err
		}
		if err := p.Chmod(p.rel, mode); err != nil {
			return err
		}
		fsys.notifyLocked(p.guest, provider.FileModeChanged)
		return nil
	})
}

// Lchown implements [fileops.FS]. The guest has one user, so it changes nothing.
func (fsys *FS) Lchown(string, int, int) error { return syscall.EPERM }

// Chtimes implements [fileops.FS].
func (fsys *FS) Chtimes(name string, atime, mtime time.Time) error {
	return fsys.change(name, true, func(p location) error { return fsys.chtimesLocked(p, atime, mtime) })
}

func (fsys *FS) chtimesLocked(p location, atime, mtime time.Time) error {
	if !p.writable {
		return syscall.EROFS
	}
	if err := fsys.copyUpLocked(p.mount, p.rel); err != nil {
		return err
	}
	return p.Chtimes(p.rel, atime, mtime)
}
