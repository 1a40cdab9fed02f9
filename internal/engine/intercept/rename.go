//go:build linux

package intercept

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"

	"golang.org/x/sys/unix"
)

// An overlay that was mounted without root cannot rename a directory that a lower layer has, and says EXDEV. The
// server then makes the directory anew under its new name, moves what it holds, and gives the sentry descriptors of
// the new directory in place of those that it had of the old one.

// maxMoveDepth bounds the descriptors that a move holds. A deeper tree gets EXDEV, as from the kernel.
const maxMoveDepth = 256

// renameat2 answers renameat2(oldDir, oldName, newDir, newName, flags).
func (h *handler) renameat2(c *call) reply {
	h.usage.mayHaveShrunk = true // the rename may replace a file
	oldName, oldOK := c.nameArg(1)
	newName, newOK := c.nameArg(3)
	if !oldOK || !newOK || !isPlainName(oldName) || !isPlainName(newName) {
		return proceed
	}
	oldDir, err := h.openFD(c, c.intArg(0))
	if err != nil {
		return replyToOpenError(err)
	}
	defer oldDir.close()
	newDir, err := h.openFD(c, c.intArg(2))
	if err != nil {
		return replyToOpenError(err)
	}
	defer newDir.close()
	f, err := h.openChild(oldDir, oldName)
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	if oldDir.mount != newDir.mount || f.mount != oldDir.mount {
		return proceed // the kernel refuses a rename between mounts
	}
	return h.rename(c, f, dirEntry{oldDir, oldName}, dirEntry{newDir, newName}, uint(uint32(c.args[4])))
}

// rename answers a rename of f, which is at from, to the name to.
func (h *handler) rename(c *call, f *file, from, to dirEntry, flags uint) reply {
	target, err := h.openChild(to.dir, to.name)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return finish(err)
	}
	if target != nil {
		defer target.close()
	}
	if target != nil && flags&unix.RENAME_NOREPLACE != 0 {
		return finish(unix.EEXIST)
	}
	moved := []*file{f}
	switch {
	case target == nil:
	case h.Rootless && flags == unix.RENAME_EXCHANGE && h.areTwoNames(from, to, f, target):
		return finish(nil) // nothing changes, and the overlay may not know that they are one file
	case flags&unix.RENAME_EXCHANGE != 0:
		moved = append(moved, target)
	case h.Rootless && flags == 0 && h.areTwoNames(from, to, f, target):
		// Linux would keep both names. The sentry forgets the old one, which would then come back with a resume.
		h.prepareRemoval(c, f)
		if err := c.checkAlive(); err != nil {
			return finish(err)
		}
		return finish(unix.Unlinkat(from.dir.fd, from.name, 0))
	default:
		h.prepareRemoval(c, target)
	}
	needsMoving := false
	for _, each := range moved {
		if h.Rootless && each.mayHaveLowerDir() {
			needsMoving = true
		} else if err := h.prepareChange(c, each); err != nil {
			return finish(err)
		}
	}
	if !needsMoving {
		return proceed
	}
	if err := c.checkAlive(); err != nil {
		return finish(err)
	}
	// The kernel checks all else first, but for whether a directory that is to be replaced is empty.
	err = unix.Renameat2(from.dir.fd, from.name, to.dir.fd, to.name, flags)
	if !errors.Is(err, unix.EXDEV) {
		return finish(err)
	}
	if target == nil {
		return finish(h.moveDir(c, from, to))
	}
	return finish(h.renameOnto(c, from, to, target, flags))
}

// areTwoNames reports whether f and target, under two different names, are one file to the sentry.
func (h *handler) areTwoNames(from, to dirEntry, f, target *file) bool {
	isOnePlace := from.name == to.name && identityOf(&from.dir.stat) == identityOf(&to.dir.stat)
	return !isOnePlace && !f.is(unix.S_IFDIR) && h.originalOf(f) == h.originalOf(target)
}

// mayHaveLowerDir reports whether f is a directory that a lower layer may have. An overlay gives a link count of 1 to
// a directory that is in several layers.
func (f *file) mayHaveLowerDir() bool {
	return f.is(unix.S_IFDIR) && (f.isLower() || f.stat.Nlink == 1)
}

// A dirEntry is a name in a directory.
type dirEntry struct {
	dir  *file
	name string
}

// renameOnto replaces a directory, or exchanges two files. It rids them of their lower layers, which the guest cannot
// see, so that the kernel can do the rename itself in one step.
func (h *handler) renameOnto(c *call, from, to dirEntry, target *file, flags uint) error {
	var err error
	if flags&unix.RENAME_EXCHANGE != 0 {
		err = h.remakeDir(c, to)
	} else {
		err = eachName(target, func(string) error { return unix.ENOTEMPTY })
	}
	if err != nil {
		return err
	}
	if err := h.remakeDir(c, from); err != nil {
		return err
	}
	return unix.Renameat2(from.dir.fd, from.name, to.dir.fd, to.name, flags)
}

// remakeDir moves a directory that a lower layer has to a name beside it, and renames it back. Unlike a draft's, that
// name is one that a save keeps, should the sandbox be killed meanwhile.
func (h *handler) remakeDir(c *call, at dirEntry) error {
	f, err := h.openChild(at.dir, at.name)
	if err != nil {
		return err
	}
	defer f.close()
	if !f.mayHaveLowerDir() {
		return nil
	}
	const keptLength = 200 // which leaves room in a name for the rest
	aside := dirEntry{at.dir, fmt.Sprintf("%s.renaming-%08x", at.name[:min(len(at.name), keptLength)], rand.Uint32())}
	if err := h.moveDir(c, at, aside); err != nil {
		return err
	}
	return h.failUnlessUndone(renameToFree(aside, at))
}

// moveDir renames a directory that a lower layer has. It first copies everything up, which is the part that is charged
// and can be refused, and which the guest cannot see.
func (h *handler) moveDir(c *call, from, to dirEntry) error {
	if err := h.copyUp(c, from, 0); err != nil {
		return err
	}
	// The sentry neither opens nor closes a directory while it renames one.
	held, err := openDescriptors(c, from.dir.stat.Mnt_id)
	if err != nil {
		return err
	}
	return (&mover{h, c, held}).move(from, to, 0)
}

// openDescriptors returns the caller's descriptors of each file on a mount.
func openDescriptors(c *call, mountID uint64) (map[identity][]int, error) {
	held := map[identity][]int{}
	err := eachOpenFile(c.procDir(), func(fd int, _ string, stat *unix.Statx_t) {
		if stat.Mnt_id == mountID {
			held[identityOf(stat)] = append(held[identityOf(stat)], fd)
		}
	})
	return held, err
}

// copyUp copies the file at at, and everything below it, to the upper layer.
func (h *handler) copyUp(c *call, at dirEntry, depth int) error {
	f, err := h.openChild(at.dir, at.name)
	if err != nil {
		return err
	}
	defer f.close()
	if depth > maxMoveDepth || f.mount != at.dir.mount || f.isOtherUsers() {
		return unix.EXDEV
	}
	if err := h.prepareChange(c, f); err != nil {
		return err
	}
	if f.isLower() {
		if err := f.setTimesOf(f); err != nil {
			return err
		}
	}
	if !f.mayHaveLowerDir() {
		return nil
	}
	return eachName(f, func(name string) error { return h.copyUp(c, dirEntry{f, name}, depth+1) })
}

// eachName calls visit with each name in dir, and stops at the first error.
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
