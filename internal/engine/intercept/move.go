//go:build linux

package intercept

import (
	"bytes"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// A mover renames a directory whose files have all been copied up, one name at a time.
//
// Each file moves by one rename, and a directory is removed only when it is empty. So a kill or a power cut half way
// leaves each file under the old name or under the new one. After an error, all is put back.
type mover struct {
	*Server
	call *call
	// held has the caller's descriptors of each file.
	held map[identity][]int
}

func renameToFree(from, to place) error {
	return unix.Renameat2(from.dir.fd, from.name, to.dir.fd, to.name, unix.RENAME_NOREPLACE)
}

func (m *mover) move(from, to place, depth int) error {
	err := renameToFree(from, to)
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
	err = m.fill(from, to, old, depth)
	if err != nil {
		_ = m.failUnlessUndone(unix.Unlinkat(to.dir.fd, to.name, unix.AT_REMOVEDIR)) // err says why the rename failed
	}
	return err
}

// fill makes the new directory at to take the place of old, which is at from. If it fails, it leaves that one empty.
func (m *mover) fill(from, to place, old *file, depth int) error {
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
	err = m.moveContents(old, made, depth)
	if err == nil {
		err = unix.Unlinkat(from.dir.fd, from.name, unix.AT_REMOVEDIR)
	}
	if err != nil {
		_ = m.failUnlessUndone(m.moveBack(old, made)) // err says why the rename failed
	}
	return err
}

func (m *mover) moveContents(old, made *file, depth int) error {
	err := eachName(old, func(name string) error { return m.move(place{old, name}, place{made, name}, depth+1) })
	if err != nil {
		return err
	}
	if err := made.setTimesOf(old); err != nil {
		return err
	}
	return give(m.call, m.held[identityOf(&old.stat)], made)
}

// moveBack undoes moveContents. No lower layer has anything in made, so each name takes one rename.
func (m *mover) moveBack(old, made *file) error {
	err := eachName(made, func(name string) error { return renameToFree(place{made, name}, place{old, name}) })
	if err != nil {
		return err
	}
	if err := old.setTimesOf(old); err != nil {
		return err
	}
	return give(m.call, m.held[identityOf(&old.stat)], old)
}

// failUnlessUndone returns err, which is from putting files back where the sentry takes them to be. If that is not nil,
// it ends the sandbox, whose guest would otherwise miss those files.
func (s *Server) failUnlessUndone(err error) error {
	if err != nil {
		s.fail(fmt.Errorf("the sandbox was ended with a directory's files under two names, "+
			"because its rename could be neither finished nor undone: %w", err))
	}
	return err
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
