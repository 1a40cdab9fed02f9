//go:build linux

package intercept

import (
	"errors"
	"io/fs"
	"path"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// An overlay that was mounted without root copies up one name of a file that has several, and so parts it from the
// others. The sentry takes all of them for one file still, and would write to whichever name it met first. So before
// such a file is changed, the server copies it up and makes each of its other names a link to the copy.

const (
	// maxLinkIndex bounds, in bytes, what the server remembers of the hard links in the lower layers of all overlays.
	maxLinkIndex = 128 << 20
	// maxParted bounds the descriptors in Server.parted.
	maxParted = 256
)

// An upperFile is the copy of a file. The time of its birth tells it from a later one that gets the same number.
type upperFile struct {
	identity
	born unix.StatxTimestamp
}

func upperFileOf(f *file) upperFile { return upperFile{identityOf(&f.stat), f.stat.Btime} }

// hasLowerLinks reports whether a copy of f would be parted from other names.
func (f *file) hasLowerLinks() bool {
	return f.isLower() && !f.is(unix.S_IFDIR) && f.stat.Nlink > 1 && !f.isForeign()
}

// originalOf returns the identity by which the sentry knows f.
func (s *Server) originalOf(f *file) identity {
	if lower, isCopy := s.copies[upperFileOf(f)]; isCopy {
		return lower
	}
	return identityOf(&f.stat)
}

// partedFrom returns the lower file that f is, or is a copy of, and whether only some of its names have the copy.
func (s *Server) partedFrom(f *file) (lower identity, isParted bool) {
	lower = s.originalOf(f)
	return lower, s.parted[lower] != nil
}

// prepareChange charges for the copy that any change to a lower file needs, and keeps the file's names together.
// Afterwards f may refer to the file by another of its names.
func (s *Server) prepareChange(c *call, f *file) error {
	lower, isParted := s.partedFrom(f)
	if f.isLower() && !isParted {
		if err := s.reserve(max(allocated(&f.stat), blockSize)); err != nil {
			return err
		}
	}
	if !s.Rootless || !isParted && !f.hasLowerLinks() {
		return nil
	}
	// The sentry has one descriptor by which it changes the file, and that may be of any of its names.
	descriptors := []int{f.theirs}
	if f.theirs < 0 { // a regular file is being renamed, so the sentry opens and closes no file meanwhile
		held, err := heldBy(c, f.stat.Mnt_id)
		if err != nil {
			return err
		}
		descriptors = held[lower]
	}
	// The kernel cannot replace a descriptor of a symbolic link. So the name that the sentry holds gets the copy.
	var first *file
	if !f.is(unix.S_IFREG) && len(descriptors) > 0 {
		if theirs, err := s.openFD(c, descriptors[0]); err == nil { // otherwise the sentry has closed it
			defer theirs.close()
			first = theirs
		}
	}
	if err := c.confirm(); err != nil {
		return err
	}
	copied, err := s.join(f.mount, lower, first)
	if err != nil || copied == nil {
		return err
	}
	defer func() { copied.close() }()
	f.fd, copied.fd = copied.fd, f.fd
	f.stat = copied.stat
	if !f.is(unix.S_IFREG) {
		return nil
	}
	return give(c, descriptors, f)
}

// link gives f one more name. The copy of a lower file with one name has that file's identity by that name alone.
// The sentry would take the new name for another file, and keep a size, a mode and an owner for each.
func (s *Server) link(f *file, at place) error {
	if err := unix.Linkat(unix.AT_FDCWD, f.path(), at.dir.fd, at.name, unix.AT_SYMLINK_FOLLOW); err != nil {
		return err
	}
	linked, err := s.openChild(at.dir, at.name)
	if err != nil {
		return errors.Join(err, unix.Unlinkat(at.dir.fd, at.name, 0))
	}
	defer linked.close()
	if original := s.originalOf(f); original != identityOf(&linked.stat) {
		s.copies[upperFileOf(linked)] = original
	}
	return nil
}

// unlinkat answers unlinkat(dir, name, flags).
func (s *Server) unlinkat(c *call) reply {
	if s.Rootless && c.intArg(2)&unix.AT_REMOVEDIR == 0 {
		if f, err := s.openAt(c, 0); err == nil {
			defer f.close()
			s.prepareRemoval(c, f)
		}
	}
	return s.shrink(c)
}

// prepareRemoval copies up a symbolic link that is to lose one of several names. The sentry may hold it by that one,
// which could not be copied up afterwards.
func (s *Server) prepareRemoval(c *call, f *file) {
	if s.Rootless && f.hasLowerLinks() && !f.is(unix.S_IFREG) {
		_ = s.prepareChange(c, f) // a full disk must not stop a removal
	}
}

// join gives all names of a lower file one copy, and returns that, or nil if the file has no name left. The name that
// is copied up is that of first, if that is given.
//
// A copy-up cannot be undone. So if the host's disk fills half way, the copy stays in s.parted, and prepareChange lets
// nothing change the file until join has finished. All its names have the same contents meanwhile.
func (s *Server) join(m *mount, lower identity, first *file) (*file, error) {
	if copied := s.parted[lower]; copied != nil && copied.isDeleted() {
		copied.close()
		delete(s.parted, lower)
	}
	if s.parted[lower] == nil {
		copied, err := s.copyUpOneName(m, lower, first)
		if err != nil || copied == nil {
			return nil, err
		}
		s.copies[upperFileOf(copied)], s.parted[lower] = lower, copied
	}
	copied := s.parted[lower]
	if err := s.linkOtherNames(lower, copied); err != nil {
		return nil, err
	}
	delete(s.parted, lower)
	return copied, nil
}

// RejoinLinks goes on with the hard links that a full disk has left parted. It is to come before a save.
func (s *Server) RejoinLinks() {
	s.mu.Lock()
	defer s.mu.Unlock()
	// They stay in s.parted, since the sentry can be given the copy only during a call.
	for lower, copied := range s.parted {
		_ = s.linkOtherNames(lower, copied) // a save with two equal files is better than none
	}
}

// copyUpOneName first charges for all names and copies up their directories, so that little can fail after it.
func (s *Server) copyUpOneName(m *mount, lower identity, first *file) (copied *file, _ error) {
	if len(s.parted) >= maxParted {
		return nil, unix.ENOSPC
	}
	if err := s.indexLinks(m); err != nil {
		return nil, err
	}
	if err := s.reserve(int64(len(m.links[lower])) * nameSize); err != nil {
		return nil, err
	}
	err := s.eachLowerName(m, lower, func(at place, _ *file) error {
		if !at.dir.isLower() {
			return nil
		}
		if err := s.reserve(blockSize); err != nil {
			return err
		}
		return at.dir.setTimesOf(at.dir)
	})
	if err != nil {
		return nil, err
	}
	if first != nil && identityOf(&first.stat) == lower {
		return s.copyUpFile(first)
	}
	err = s.eachLowerName(m, lower, func(_ place, found *file) (err error) {
		if copied, err = s.copyUpFile(found); err != nil {
			return err
		}
		return fs.SkipAll
	})
	if errors.Is(err, fs.SkipAll) {
		return copied, nil
	}
	return nil, err
}

func (s *Server) linkOtherNames(lower identity, copied *file) error {
	return s.eachLowerName(copied.mount, lower, func(at place, _ *file) error { return linkOver(at, copied) })
}

// eachLowerName calls use for each name that a lower file still has.
func (s *Server) eachLowerName(m *mount, lower identity, use func(place, *file) error) error {
	for _, name := range m.links[lower] {
		if err := s.atLowerName(m.top, name, lower, use); err != nil {
			return err
		}
	}
	return nil
}

// atLowerName calls use, unless the guest has removed the name or has put another file there.
func (s *Server) atLowerName(top *file, name string, lower identity, use func(place, *file) error) error {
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
	dir, err := s.adopt(fd)
	if err != nil {
		return err
	}
	defer dir.close()
	found, err := s.openChild(dir, path.Base(name))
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
	return use(place{dir, path.Base(name)}, found)
}

func (s *Server) copyUpFile(f *file) (*file, error) {
	if err := f.setTimesOf(f); err != nil {
		return nil, err
	}
	return s.open(unix.AT_FDCWD, f.path(), 0)
}

// linkOver makes a name a link to f, and leaves no sign of that on the directory.
func linkOver(at place, f *file) error {
	draft := fileops.DraftName() // no save has it, should the sandbox be killed now
	if err := unix.Linkat(unix.AT_FDCWD, f.path(), at.dir.fd, draft, unix.AT_SYMLINK_FOLLOW); err != nil {
		return err
	}
	if err := unix.Renameat(at.dir.fd, draft, at.dir.fd, at.name); err != nil {
		return errors.Join(err, unix.Unlinkat(at.dir.fd, draft, 0))
	}
	return at.dir.setTimesOf(at.dir)
}

// indexLinks finds the names of the lower files that have several, the first time that one of them is to change.
// Those names cannot move, since a rename copies a file up.
func (s *Server) indexLinks(m *mount) error {
	if m.links != nil {
		return nil
	}
	links, size := map[identity][]string{}, s.linkIndexSize
	var search func(dir *file, dirPath string) error
	search = func(dir *file, dirPath string) error {
		return eachName(dir, func(name string) error {
			f, err := s.openChild(dir, name)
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
	m.links, s.linkIndexSize = links, size
	return nil
}
