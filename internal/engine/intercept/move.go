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
	*handler
	call *call
	// held has the caller's descriptors of each file.
	held map[identity][]int
}

// renameToFree renames from to a name that must not exist.
func renameToFree(from, to dirEntry) error {
	return unix.Renameat2(from.dir.fd, from.name, to.dir.fd, to.name, unix.RENAME_NOREPLACE)
}

// move renames from to a name that must not exist. If the kernel refuses with EXDEV, move creates a directory under
// the new name and fills it.
func (m *mover) move(from, to dirEntry, depth int) error {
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

// fill makes the new directory at to stand in for old, which is at from. After a failure the new directory is empty.
func (m *mover) fill(from, to dirEntry, old *file, depth int) error {
	created, err := m.openChild(to.dir, to.name)
	if err != nil {
		return err
	}
	defer created.close()
	if !old.is(unix.S_IFDIR) || !created.is(unix.S_IFDIR) { // the sentry has swapped a directory for another file
		return unix.ENOTDIR
	}
	if err := copyAttributes(old, created); err != nil {
		return err
	}
	err = m.emptyAndRemove(from, old, created, depth)
	if err != nil {
		_ = m.failUnlessUndone(m.moveBack(old, created)) // err says why the rename failed
	}
	return err
}

// moveContents moves each entry of old into created, and gives created the times and the caller's descriptors of old.
func (m *mover) moveContents(old, created *file, depth int) error {
	err := eachName(old, func(name string) error {
		return m.move(dirEntry{old, name}, dirEntry{created, name}, depth+1)
	})
	if err != nil {
		return err
	}
	if err := created.setTimesOf(old); err != nil {
		return err
	}
	return redirectFDs(m.call, m.held[identityOf(&old.stat)], created)
}

// moveBack undoes moveContents. No lower layer has anything in created, so each name takes one rename.
func (m *mover) moveBack(old, created *file) error {
	err := eachName(created, func(name string) error {
		return renameToFree(dirEntry{created, name}, dirEntry{old, name})
	})
	if err != nil {
		return err
	}
	if err := old.setTimesOf(old); err != nil {
		return err
	}
	return redirectFDs(m.call, m.held[identityOf(&old.stat)], old)
}

// failUnlessUndone returns err, which is from putting files back where the sentry takes them to be. If that is not nil,
// it ends the sandbox, whose guest would otherwise miss those files.
func (h *handler) failUnlessUndone(err error) error {
	if err != nil {
		h.fail(fmt.Errorf("the sandbox was ended with a directory's files under two names, "+
			"because its rename could be neither finished nor undone: %w", err))
	}
	return err
}

// redirectFDs makes some of the caller's descriptors refer to f, a directory or a regular file, open for reading.
func redirectFDs(c *call, descriptors []int, f *file) error {
	for _, callerFD := range descriptors {
		serverFD, err := unix.Open(f.path(), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		err = c.replaceFD(callerFD, serverFD)
		unix.Close(serverFD)
		if err != nil {
			return err
		}
	}
	return nil
}

// copyAttributes copies a directory's mode and extended attributes, among which is its owner.
func copyAttributes(from, to *file) error {
	names := make([]byte, maxAttributeSize)
	value := make([]byte, maxAttributeSize)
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

// emptyAndRemove moves the contents of old, which is at from, into created, and then removes old.
func (m *mover) emptyAndRemove(from dirEntry, old, created *file, depth int) error {
	if err := m.moveContents(old, created, depth); err != nil {
		return err
	}
	return unix.Unlinkat(from.dir.fd, from.name, unix.AT_REMOVEDIR)
}
