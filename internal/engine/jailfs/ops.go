package jailfs

import (
	"cmp"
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

// The guest's changes are made with the host process's authority, so in a bind
// it may neither make nor alter a file that has these.
const privileged = fs.ModeSetuid | fs.ModeSetgid

func (fsys *FS) isPrivileged(p place, mode fs.FileMode) bool {
	return !p.private && !mode.IsDir() && mode&privileged != 0
}

func (p place) readlink() (string, error) {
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
	p, err := fsys.find(name, follow)
	return p.info, err
}

// Readlink implements [fileops.FS].
func (fsys *FS) Readlink(name string) (string, error) {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	p, err := fsys.find(name, false)
	if err != nil {
		return "", err
	}
	return p.readlink()
}

// Mkdir implements [fileops.FS].
func (fsys *FS) Mkdir(name string, perm fs.FileMode) error {
	return fsys.createAt(name, func(p place) error { return p.adopt(p.Mkdir(p.rel, perm.Perm())) })
}

// Symlink implements [fileops.FS].
func (fsys *FS) Symlink(target, name string) error {
	return fsys.createAt(name, func(p place) error { return p.adopt(p.Symlink(target, p.rel)) })
}

// Link implements [fileops.FS].
func (fsys *FS) Link(target, name string) error {
	return fsys.createAt(name, func(p place) error {
		old, err := fsys.find(target, false)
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
		if err := fsys.copyUp(old.mount, old.rel); err != nil {
			return err
		}
		return p.Link(old.rel, p.rel)
	})
}

func (fsys *FS) createAt(name string, create func(place) error) error {
	fsys.lockToChange()
	defer fsys.mu.Unlock()
	p, err := fsys.resolve(name, false)
	if err != nil {
		return err
	}
	return fsys.create(p, create)
}

func (fsys *FS) create(p place, create func(place) error) error {
	switch {
	case p.info != nil:
		return syscall.EEXIST
	case !p.writable:
		return syscall.EROFS
	}
	if err := fsys.copyUp(p.mount, path.Dir(p.rel)); err != nil {
		return err
	}
	if err := fsys.charge(p.mount, entryCost); err != nil {
		return err
	}
	if err := create(p); err != nil {
		fsys.refund(p.mount, entryCost)
		return fileops.Cause(err)
	}
	p.generation++
	fsys.announce(p.guest, provider.FileCreated)
	return nil
}

// adopt gives a new entry to the mount's owner, if it was created.
func (p place) adopt(err error) error {
	if err == nil && p.owner != nil {
		_ = p.Lchown(p.rel, p.owner.uid, p.owner.gid) // not every filesystem has owners
	}
	return err
}

// change runs an operation on an entry that exists and may be written.
func (fsys *FS) change(name string, follow bool, run func(place) error) error {
	fsys.lockToChange()
	defer fsys.mu.Unlock()
	p, err := fsys.find(name, follow)
	if err != nil {
		return err
	}
	if !p.writable {
		return syscall.EROFS
	}
	return fileops.Cause(run(p))
}

func (fsys *FS) holdsMount(p place) bool {
	return p.rel == "." || slices.ContainsFunc(fsys.mounts, func(m *mount) bool { return tree.Within(p.guest, m.at) })
}

// Remove implements [fileops.FS].
func (fsys *FS) Remove(name string) error { return fsys.change(name, false, fsys.remove) }

func (fsys *FS) remove(p place) error {
	if fsys.holdsMount(p) {
		return syscall.EBUSY
	}
	if err := cmp.Or(p.checkEmpty(), fsys.copyUp(p.mount, path.Dir(p.rel))); err != nil {
		return err
	}
	if err := fsys.hideBeforeLeaving(p); err != nil {
		return err
	}
	p.generation++
	if !p.isLower {
		if err := p.Remove(p.rel); err != nil {
			return err
		}
		fsys.unlinked(p)
	}
	fsys.announce(p.guest, provider.FileRemoved)
	return nil
}

// Rename implements [fileops.FS].
func (fsys *FS) Rename(from, to string) error { return fsys.rename(from, to, false) }

// Replace is POSIX's rename, in which, unlike in package os, a directory may replace an empty one.
func (fsys *FS) Replace(from, to string) error { return fsys.rename(from, to, true) }

// vacate removes the directory at p, if old may take its place.
func (fsys *FS) vacate(p, old place) error {
	switch {
	case !old.info.IsDir():
		return syscall.EISDIR
	case tree.Within(old.guest, p.guest):
		return syscall.EINVAL
	}
	if err := p.checkEmpty(); err != nil {
		return err
	}
	if err := fsys.copyUpAll(old.mount, old.rel); err != nil { // first, since it may not fit
		return err
	}
	return fsys.remove(p)
}

func (fsys *FS) rename(from, to string, replacesDir bool) error {
	return fsys.change(from, false, func(old place) error {
		p, err := fsys.resolve(to, false)
		switch {
		case err != nil:
			return err
		case fsys.holdsMount(old), fsys.holdsMount(p):
			return syscall.EBUSY
		case p.mount != old.mount:
			return syscall.EXDEV
		case p.info != nil && os.SameFile(old.info, p.info):
			return nil
		case replacesDir && p.info != nil && p.info.IsDir():
			if err := fsys.vacate(p, old); err != nil {
				return err
			}
			p.info, p.isLower = nil, false
		case p.isLower && p.info.IsDir():
			return syscall.EEXIST // as package os says of any directory
		case p.isLower && old.info.IsDir():
			return syscall.ENOTDIR
		}
		if err := cmp.Or(fsys.copyUpAll(old.mount, old.rel), fsys.copyUp(p.mount, path.Dir(p.rel))); err != nil {
			return err
		}
		if p.info != nil {
			if err := p.checkEmpty(); err != nil {
				return err
			}
		}
		if err := fsys.prepareMove(old, p); err != nil {
			return err
		}
		if err := p.Rename(old.rel, p.rel); err != nil {
			return err
		}
		p.generation++
		if p.info != nil && !p.isLower {
			fsys.unlinked(p)
		}
		defer fsys.moved(old.guest, p.guest)
		return fsys.hideReplaced(p)
	})
}

// Chmod implements [fileops.FS].
func (fsys *FS) Chmod(name string, mode fs.FileMode) error {
	return fsys.change(name, true, func(p place) error {
		if fsys.isPrivileged(p, mode|p.info.Mode()) || p.info.Mode()&fs.ModeDevice != 0 {
			return syscall.EPERM
		}
		if err := cmp.Or(fsys.copyUp(p.mount, p.rel), p.Chmod(p.rel, mode)); err != nil {
			return err
		}
		fsys.announce(p.guest, provider.FileModeChanged)
		return nil
	})
}

// Lchown implements [fileops.FS]. The guest has one user, so it changes nothing.
func (fsys *FS) Lchown(string, int, int) error { return syscall.EPERM }

// Chtimes implements [fileops.FS].
func (fsys *FS) Chtimes(name string, atime, mtime time.Time) error {
	return fsys.change(name, true, func(p place) error { return fsys.chtimes(p, atime, mtime) })
}

func (fsys *FS) chtimes(p place, atime, mtime time.Time) error {
	if !p.writable {
		return syscall.EROFS
	}
	return cmp.Or(fsys.copyUp(p.mount, p.rel), p.Chtimes(p.rel, atime, mtime))
}
