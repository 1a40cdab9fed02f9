//go:build linux

package intercept

import (
	"errors"
	"io/fs"
	"path"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// An overlay that was mounted without root copies up one name of a file that has several, and so splits it from the
// others. The sentry takes all of them for one file still, and would write to whichever name it met first. So before
// such a file is changed, the server copies it up and makes each of its other names a link to the copy.

const (
	// maxLinkIndex bounds, in bytes, what the server remembers of the hard links in the lower layers of all overlays.
	maxLinkIndex = 128 << 20
	// maxSplit bounds the descriptors in handler.split.
	maxSplit = 256
)

// An upperFile identifies the copy of a file. Its birth time tells it from a later file that gets the same inode
// number.
type upperFile struct {
	identity
	birthTime unix.StatxTimestamp
}

func upperFileOf(f *file) upperFile { return upperFile{identityOf(&f.stat), f.stat.Btime} }

// hasLowerLinks reports whether a copy of f would be split from other names.
func (f *file) hasLowerLinks() bool {
	return f.isLower() && !f.is(unix.S_IFDIR) && f.stat.Nlink > 1 && !f.isOtherUsers()
}

// originalOf returns the identity by which the sentry knows f.
func (h *handler) originalOf(f *file) identity {
	if lower, isCopy := h.copies[upperFileOf(f)]; isCopy {
		return lower
	}
	return identityOf(&f.stat)
}

// splitState returns the lower file that f is, or is a copy of, and whether only some of that file's names have the
// copy.
func (h *handler) splitState(f *file) (lower identity, isSplit bool) {
	lower = h.originalOf(f)
	return lower, h.split[lower] != nil
}

// prepareChange charges for the copy that any change to a lower file needs, and keeps the file's names together.
// Afterwards f may refer to the file by another of its names.
func (h *handler) prepareChange(c *call, f *file) error {
	lower, isSplit := h.splitState(f)
	if f.isLower() && !isSplit {
		if err := h.reserve(max(allocated(&f.stat), blockSize)); err != nil {
			return err
		}
	}
	if !h.Rootless || !isSplit && !f.hasLowerLinks() {
		return nil
	}
	// The sentry has one descriptor by which it changes the file, and that may be of any of its names.
	descriptors := []int{f.callerFD}
	if f.callerFD < 0 { // a regular file is being renamed, so the sentry opens and closes no file meanwhile
		held, err := openDescriptors(c, f.stat.Mnt_id)
		if err != nil {
			return err
		}
		descriptors = held[lower]
	}
	// The kernel cannot replace a descriptor of a symbolic link. So the name that the sentry holds gets the copy.
	var first *file
	if !f.is(unix.S_IFREG) && len(descriptors) > 0 {
		if held, err := h.openFD(c, descriptors[0]); err == nil { // otherwise the sentry has closed it
			defer held.close()
			first = held
		}
	}
	if err := c.checkAlive(); err != nil {
		return err
	}
	copied, err := h.joinNames(f.mount, lower, first)
	if err != nil || copied == nil {
		return err
	}
	defer func() { copied.close() }()
	f.fd, copied.fd = copied.fd, f.fd
	f.stat = copied.stat
	if !f.is(unix.S_IFREG) {
		return nil
	}
	return redirectFDs(c, descriptors, f)
}

// link gives f one more name. The copy of a lower file with one name has that file's identity by that name alone.
// The sentry would take the new name for another file, and keep a size, a mode and an owner for each.
func (h *handler) link(f *file, at dirEntry) error {
	if err := unix.Linkat(unix.AT_FDCWD, f.path(), at.dir.fd, at.name, unix.AT_SYMLINK_FOLLOW); err != nil {
		return err
	}
	linked, err := h.openChild(at.dir, at.name)
	if err != nil {
		undoErr := unix.Unlinkat(at.dir.fd, at.name, 0)
		return errors.Join(err, undoErr)
	}
	defer linked.close()
	if original := h.originalOf(f); original != identityOf(&linked.stat) {
		h.copies[upperFileOf(linked)] = original
	}
	return nil
}

// unlinkat answers unlinkat(dir, name, flags).
func (h *handler) unlinkat(c *call) reply {
	if h.Rootless && c.intArg(2)&unix.AT_REMOVEDIR == 0 {
		if f, err := h.openAt(c, 0); err == nil {
			defer f.close()
			h.prepareRemoval(c, f)
		}
	}
	return h.shrink(c)
}

// prepareRemoval copies up a symbolic link that is to lose one of several names. The sentry may hold it by that one,
// which could not be copied up afterwards.
func (h *handler) prepareRemoval(c *call, f *file) {
	if h.Rootless && f.hasLowerLinks() && !f.is(unix.S_IFREG) {
		_ = h.prepareChange(c, f) // a full disk must not stop a removal
	}
}

// joinNames gives all names of a lower file one copy, and returns that copy, or nil if the file has no name left. If
// first is not nil, its name is the one that is copied up.
//
// A copy-up cannot be undone. So if the host's disk fills
// half way, the copy stays in h.split, and prepareChange lets nothing change the file until joinNames has finished.
// All the names have the same contents meanwhile.
func (h *handler) joinNames(m *mount, lower identity, first *file) (*file, error) {
	if copied := h.split[lower]; copied != nil && copied.isDeleted() {
		copied.close()
		delete(h.split, lower)
	}
	if h.split[lower] == nil {
		copied, err := h.copyUpOneName(m, lower, first)
		if err != nil || copied == nil {
			return nil, err
		}
		h.copies[upperFileOf(copied)] = lower
		h.split[lower] = copied
	}
	copied := h.split[lower]
	if err := h.linkOtherNames(lower, copied); err != nil {
		return nil, err
	}
	delete(h.split, lower)
	return copied, nil
}

// RejoinLinks tries again to join the hard links that a full disk has left split. Call it before a save.
func (s *Server) RejoinLinks() {
	s.mu.Lock()
	defer s.mu.Unlock()
	// The copies stay in s.split, since the sentry can be given the copy only during a call.
	for lower, copied := range s.split {
		_ = s.linkOtherNames(lower, copied) // a save with two equal files is better than none
	}
}

// copyUpOneName copies up a lower file by one of its names, and returns the copy, or nil if the file has no name left.
// It first charges for all the names and copies up their directories, so that little can fail afterwards.
func (h *handler) copyUpOneName(m *mount, lower identity, first *file) (copied *file, _ error) {
	if len(h.split) >= maxSplit {
		return nil, unix.ENOSPC
	}
	if err := h.indexLinks(m); err != nil {
		return nil, err
	}
	if err := h.reserve(int64(len(m.links[lower])) * nameSize); err != nil {
		return nil, err
	}
	err := h.eachLowerName(m, lower, func(at dirEntry, _ *file) error {
		if !at.dir.isLower() {
			return nil
		}
		if err := h.reserve(blockSize); err != nil {
			return err
		}
		return at.dir.setTimesOf(at.dir)
	})
	if err != nil {
		return nil, err
	}
	if first != nil && identityOf(&first.stat) == lower {
		return h.copyUpFile(first)
	}
	err = h.eachLowerName(m, lower, func(_ dirEntry, found *file) (err error) {
		if copied, err = h.copyUpFile(found); err != nil {
			return err
		}
		return fs.SkipAll
	})
	if errors.Is(err, fs.SkipAll) {
		return copied, nil
	}
	return nil, err
}

// linkOtherNames makes each name that a lower file still has a link to copied.
func (h *handler) linkOtherNames(lower identity, copied *file) error {
	return h.eachLowerName(copied.mount, lower, func(at dirEntry, _ *file) error { return linkOver(at, copied) })
}

// eachLowerName calls use for each name that a lower file still has.
func (h *handler) eachLowerName(m *mount, lower identity, use func(dirEntry, *file) error) error {
	for _, name := range m.links[lower] {
		if err := h.atLowerName(m.top, name, lower, use); err != nil {
			return err
		}
	}
	return nil
}

// atLowerName calls use, unless the guest has removed the name or has put another file there.
func (h *handler) atLowerName(top *file, name string, lower identity, use func(dirEntry, *file) error) error {
	fd, err := unix.Openat2(top.fd, path.Dir(name), &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil
	}
	if err != nil {
		return err
	}
	dir, err := h.fileFromFD(fd)
	if err != nil {
		return err
	}
	defer dir.close()
	found, err := h.openChild(dir, path.Base(name))
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return err
	}
	defer found.close()
	if identityOf(&found.stat) != lower {
		return nil
	}
	return use(dirEntry{dir, path.Base(name)}, found)
}

// copyUpFile copies f to the upper layer, and opens the copy.
func (h *handler) copyUpFile(f *file) (*file, error) {
	if err := f.setTimesOf(f); err != nil {
		return nil, err
	}
	return h.open(unix.AT_FDCWD, f.path(), 0)
}

// linkOver makes a name a link to f, and leaves no sign of that on the directory.
func linkOver(at dirEntry, f *file) error {
	draft := fileops.DraftName() // a save leaves this name out, should the sandbox be killed now
	if err := unix.Linkat(unix.AT_FDCWD, f.path(), at.dir.fd, draft, unix.AT_SYMLINK_FOLLOW); err != nil {
		return err
	}
	if err := unix.Renameat(at.dir.fd, draft, at.dir.fd, at.name); err != nil {
		undoErr := unix.Unlinkat(at.dir.fd, draft, 0)
		return errors.Join(err, undoErr)
	}
	return at.dir.setTimesOf(at.dir)
}

// indexLinks finds the names of the lower files that have several, the first time that one of them is to change.
// Those names cannot move, since a rename copies a file up.
func (h *handler) indexLinks(m *mount) error {
	if m.links != nil {
		return nil
	}
	links := map[identity][]string{}
	size := h.linkIndexSize
	var search func(dir *file, dirPath string) error
	search = func(dir *file, dirPath string) error {
		return eachName(dir, func(name string) error {
			f, err := h.openChild(dir, name)
			if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EACCES) {
				return nil
			}
			if err != nil {
				return err
			}
			defer f.close()
			name = path.Join(dirPath, name)
			switch {
			case f.mount != m || len(name) >= unix.PathMax:
			case f.mayHaveLowerDir():
				if err := search(f, name); !errors.Is(err, unix.EACCES) { // the guest cannot read it either
					return err
				}
			case f.hasLowerLinks():
				const overhead = 128
				size += len(name) + overhead
				if size > maxLinkIndex {
					return unix.EMLINK
				}
				links[identityOf(&f.stat)] = append(links[identityOf(&f.stat)], name)
			}
			return nil
		})
	}
	if err := search(m.top, "."); err != nil {
		return err
	}
	m.links = links
	h.linkIndexSize = size
	return nil
}
