//go:build linux

package intercept

import (
	"errors"
	"path"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/fileops"
)

// An overlay that was mounted without root copies up one name of a file that has several, and so parts it from the
// others. The sentry takes all of them for one file still, and would write to whichever name it met first. So before
// such a file is changed, the server copies it up and makes each of its other names a link to the copy.

// maxLinkIndex bounds, in bytes, what the server remembers of the hard links in the lower layers of all overlays.
const maxLinkIndex = 128 << 20

// An upperFile is the copy of a file. The time of its birth tells it from a later one that gets the same number.
type upperFile struct {
	identity
	born unix.StatxTimestamp
}

func upperFileOf(f *file) upperFile { return upperFile{identityOf(&f.stat), f.stat.Btime} }

// prepareChange charges for the copy that any change to a lower file needs, and keeps the file's names together.
// Afterwards f may refer to the file by another of its names.
func (s *Server) prepareChange(c *call, f *file) error {
	if !f.isLower() {
		return nil
	}
	if err := s.reserve(max(allocated(&f.stat), blockSize)); err != nil {
		return err
	}
	if !s.Rootless || !f.is(unix.S_IFREG) || f.stat.Nlink < 2 || f.isForeign() {
		return nil
	}
	if err := c.confirm(); err != nil {
		return err
	}
	lower := identityOf(&f.stat)
	copied, err := s.copyUpWithLinks(f)
	if err != nil || copied == nil {
		return err
	}
	defer func() { copied.close() }()
	s.copies[upperFileOf(copied)] = lower

	// The sentry has one descriptor by which it changes the file, and that may be of any of its names.
	descriptors := []int{f.theirs}
	if f.theirs < 0 { // it is renaming, and so opens and closes no file meanwhile
		held, err := heldBy(c, f.stat.Mnt_id)
		if err != nil {
			return err
		}
		descriptors = held[lower]
	}
	f.fd, copied.fd = copied.fd, f.fd
	f.stat = copied.stat
	return give(c, descriptors, f)
}

// copyUpWithLinks returns the copy, or nil if the file has no name left.
func (s *Server) copyUpWithLinks(f *file) (copied *file, _ error) {
	top, lower := f.mount.top, identityOf(&f.stat)
	if err := s.indexLinks(f.mount); err != nil {
		return nil, err
	}
	for _, name := range f.mount.links[lower] {
		err := s.atLowerName(top, name, lower, func(at place, found *file) (err error) {
			if copied == nil {
				copied, err = s.copyUpFile(at, found)
				return err
			}
			return linkOver(at, copied)
		})
		if err != nil && copied != nil {
			copied.close()
		}
		if err != nil {
			return nil, err
		}
	}
	return copied, nil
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

func (s *Server) copyUpFile(at place, f *file) (*file, error) {
	if err := f.setTimesOf(f); err != nil {
		return nil, err
	}
	return s.openChild(at.dir, at.name)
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
			case f.is(unix.S_IFREG) && f.stat.Nlink > 1 && f.isLower():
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
