//go:build linux

package intercept

import (
	"bytes"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// An overlay that was mounted without root cannot rename a directory that a lower layer has, and says EXDEV. The
// server then makes the directory anew under its new name, moves what it holds, and gives the sentry descriptors of
// the new directory in place of those that it had of the old one.

// maxMoveDepth bounds the descriptors that a move holds. A deeper tree gets EXDEV, as from the kernel.
const maxMoveDepth = 256

// renameat2 answers renameat2(oldDir, oldName, newDir, newName, flags).
func (s *Server) renameat2(c *call) reply {
	s.usage.mayHaveShrunk = true // it may replace a file
	oldName, oldOK := c.nameArg(1)
	newName, newOK := c.nameArg(3)
	if !oldOK || !newOK || !isPlainName(oldName) || !isPlainName(newName) {
		return proceed
	}
	oldDir, err := s.openFD(c, c.intArg(0))
	if err != nil {
		return pass(err)
	}
	defer oldDir.close()
	newDir, err := s.openFD(c, c.intArg(2))
	if err != nil {
		return pass(err)
	}
	defer newDir.close()
	f, err := s.openChild(oldDir, oldName)
	if err != nil {
		return pass(err)
	}
	defer f.close()

	flags := uint(uint32(c.args[4]))
	isPlain := flags&^unix.RENAME_NOREPLACE == 0 && oldDir.mount == newDir.mount
	if !s.Rootless || !isPlain || !f.mayHaveLowerDir() {
		return proceedUnless(s.prepareChange(c, f))
	}
	if err := c.confirm(); err != nil {
		return finish(err)
	}
	// The kernel checks all else first, but for whether a directory that is to be replaced is empty.
	err = unix.Renameat2(oldDir.fd, oldName, newDir.fd, newName, flags)
	if !errors.Is(err, unix.EXDEV) {
		return finish(err)
	}
	return finish(s.renameByMoving(c, place{oldDir, oldName}, place{newDir, newName}))
}

// mayHaveLowerDir is false for a directory that is in the upper layer alone, and for any other kind of file. An
// overlay gives one link to a directory that is in several layers.
func (f *file) mayHaveLowerDir() bool {
	return f.is(unix.S_IFDIR) && (f.isLower() || f.stat.Nlink == 1)
}

// A place is a name in a directory.
type place struct {
	dir  *file
	name string
}

// renameByMoving first does all that needs space or can be refused, none of which the guest can see. If the sandbox is
// killed after that, each file is under the old name or under the new one.
func (s *Server) renameByMoving(c *call, from, to place) error {
	if err := s.copyUp(c, from, 0); err != nil {
		return err
	}
	// The sentry neither opens nor closes a directory while it renames one.
	held, err := heldBy(c, from.dir.stat.Mnt_id)
	if err != nil {
		return err
	}
	err = unix.Unlinkat(to.dir.fd, to.name, unix.AT_REMOVEDIR)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	return (&mover{s, c, held}).move(from, to, 0)
}

// heldBy returns the caller's descriptors of each file on a mount.
func heldBy(c *call, mountID uint64) (map[identity][]int, error) {
	held := map[identity][]int{}
	err := eachOpenFile(c.procDir(), func(fd int, _ string, stat *unix.Statx_t) {
		if stat.Mnt_id == mountID {
			held[identityOf(stat)] = append(held[identityOf(stat)], fd)
		}
	})
	return held, err
}

// copyUp copies to the upper layer all that is at a place.
func (s *Server) copyUp(c *call, at place, depth int) error {
	f, err := s.openChild(at.dir, at.name)
	if err != nil {
		return err
	}
	defer f.close()
	if depth > maxMoveDepth || f.mount != at.dir.mount || f.isForeign() {
		return unix.EXDEV
	}
	if f.isLower() {
		if err := s.prepareChange(c, f); err != nil {
			return err
		}
		if err := f.setTimesOf(f); err != nil {
			return err
		}
	}
	if !f.mayHaveLowerDir() {
		return nil
	}
	return eachName(f, func(name string) error { return s.copyUp(c, place{f, name}, depth+1) })
}

func eachName(dir *file, visit func(name string) error) error {
	listing, err := os.Open(dir.path())
	if err != nil {
		return err
	}
	defer listing.Close()
	for {
		names, err := listing.Readdirnames(64)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		for _, name := range names {
			if err := visit(name); err != nil {
				return err
			}
		}
	}
}

type mover struct {
	*Server
	call *call
	// held has the caller's descriptors of each file.
	held map[identity][]int
}

func (m *mover) move(from, to place, depth int) error {
	err := unix.Renameat2(from.dir.fd, from.name, to.dir.fd, to.name, unix.RENAME_NOREPLACE)
	if !errors.Is(err, unix.EXDEV) || depth > maxMoveDepth {
		return err
	}
	old, err := m.openChild(from.dir, from.name)
	if err != nil {
		return err
	}
	defer old.close()
	if err := unix.Mkdirat(to.dir.fd, to.name, 0o700); err != nil {
		return err
	}
	made, err := m.openChild(to.dir, to.name)
	if err != nil {
		return err
	}
	defer made.close()
	if !old.is(unix.S_IFDIR) || !made.is(unix.S_IFDIR) { // the sentry has swapped one
		return unix.ENOTDIR
	}
	if err := copyAttributes(old, made); err != nil {
		return err
	}
	err = eachName(old, func(name string) error { return m.move(place{old, name}, place{made, name}, depth+1) })
	if err != nil {
		return err
	}
	if err := made.setTimesOf(old); err != nil {
		return err
	}
	if err := give(m.call, m.held[identityOf(&old.stat)], made); err != nil {
		return err
	}
	return unix.Unlinkat(from.dir.fd, from.name, unix.AT_REMOVEDIR)
}

// give makes some of the caller's descriptors refer to a directory or a regular file, for reading.
func give(c *call, descriptors []int, f *file) error {
	for _, theirs := range descriptors {
		ours, err := unix.Open(f.path(), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		err = c.replaceFD(theirs, ours)
		unix.Close(ours)
		if err != nil {
			return err
		}
	}
	return nil
}

// copyAttributes copies a directory's mode and extended attributes, among which is its owner.
func copyAttributes(from, to *file) error {
	names, value := make([]byte, maxAttributeSize), make([]byte, maxAttributeSize)
	size, err := unix.Listxattr(from.path(), names)
	if err != nil {
		return err
	}
	for name := range bytes.SplitSeq(names[:size], []byte{0}) {
		if !bytes.HasPrefix(name, []byte("user.")) && !bytes.HasPrefix(name, []byte("system.posix_acl_")) {
			continue
		}
		size, err := unix.Getxattr(from.path(), string(name), value)
		if err != nil {
			return err
		}
		if err := unix.Setxattr(to.path(), string(name), value[:size], 0); err != nil {
			return err
		}
	}
	return unix.Chmod(to.path(), uint32(from.stat.Mode&^unix.S_IFMT))
}
