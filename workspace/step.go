package workspace

import (
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A step is one atomic change to the checkout. Whether a step was taken can be told from the files.
type step struct {
	Do    move     `cbor:"do"`
	Path  string   `cbor:"path"`
	Slot  string   `cbor:"slot"`
	Holds contents `cbor:"holds"`
	Owner owner    `cbor:"owner"`
}

// A move is the kind of a step. Journals store these numbers.
type move int

const (
	takeOut   move = 1 // move the file at Path to Slot
	putIn     move = 2 // move the file in Slot to Path
	removeDir move = 3
	makeDir   move = 4
)

// applyStep takes one step. It returns ErrConflict if the checkout is not as the plan found it.
func (j *journal) applyStep(s step) error {
	slot := j.Stage + "/" + s.Slot
	switch s.Do {
	case takeOut:
		if info, err := lstatNoLinks(j.root, s.Path); err != nil || info.IsDir() {
			return ErrConflict
		}
		if err := j.root.Rename(s.Path, slot); err != nil {
			return err
		}
		// The contents are checked after the move, when no editor can save over the file unnoticed.
		return s.Holds.mustBeAt(j.root, slot)
	case putIn:
		return j.moveIn(slot, s.Path)
	case removeDir:
		if info, err := lstatNoLinks(j.root, s.Path); err != nil || !info.IsDir() {
			return ErrConflict
		}
		return conflictIfTaken(j.root.Remove(s.Path))
	}
	return j.makeDir(s)
}

// undo reverses a step if it was taken, and otherwise does nothing.
func (j *journal) undo(s step) error {
	slot := j.Stage + "/" + s.Slot
	_, slotErr := j.root.Lstat(slot)
	info, err := lstatNoLinks(j.root, s.Path)
	if err := errors.Join(ignoreAbsent(slotErr), ignoreAbsent(err)); err != nil {
		return err
	}
	inSlot, inPlace := slotErr == nil, err == nil
	switch {
	case s.Do == takeOut && inSlot:
		return j.moveIn(slot, s.Path)
	case s.Do == putIn && !inSlot && inPlace:
		if err := s.Holds.mustBeAt(j.root, s.Path); err != nil {
			return err
		}
		return j.root.Rename(s.Path, slot)
	case s.Do == putIn && !inSlot:
		// The new file has gone. An empty slot marks the step as undone, or a repeated rollback would take the
		// restored old file for an edit of the new file.
		return j.root.WriteFile(slot, nil, 0o600)
	case s.Do == removeDir && !inPlace:
		if err := j.makeDir(s); err != nil {
			return err
		}
		return j.root.Chmod(s.Path, s.Holds.Mode&fileops.ModeBits)
	case s.Do == makeDir && inPlace && info.IsDir():
		if err := j.root.Remove(s.Path); !errors.Is(err, fs.ErrExist) { // a directory that has gained files stays
			return err
		}
	}
	return nil
}

// checkFree fails unless a name is unused, in a directory that no link leads to.
func (j *journal) checkFree(name string) error {
	if dir, err := lstatNoLinks(j.root, path.Dir(name)); err != nil || !dir.IsDir() {
		return ErrConflict
	}
	_, err := j.root.Lstat(name)
	if err == nil {
		return ErrConflict
	}
	return ignoreAbsent(err)
}

// moveIn moves the file in slot to name, and never replaces a file.
func (j *journal) moveIn(slot, name string) error {
	if err := j.checkFree(name); err != nil {
		return err
	}
	checkpoint()
	return conflictIfTaken(renameNoReplace(j.root, slot, name))
}

func (j *journal) makeDir(s step) error {
	if err := j.checkFree(s.Path); err != nil {
		return err
	}
	if err := j.root.Mkdir(s.Path, 0o777); err != nil {
		return conflictIfTaken(err)
	}
	return s.Owner.chown(j.root, s.Path)
}

// conflictIfTaken turns "exists" and "not empty" into ErrConflict.
func conflictIfTaken(err error) error {
	if errors.Is(err, fs.ErrExist) {
		return ErrConflict
	}
	return err
}

// lstatNoLinks is Lstat, except that nothing exists below a link or a file.
func lstatNoLinks(root *os.Root, name string) (fs.FileInfo, error) {
	if dir := path.Dir(name); dir != "." {
		info, err := lstatNoLinks(root, dir)
		if err != nil {
			return nil, err
		}
		if !info.IsDir() {
			return nil, fs.ErrNotExist
		}
	}
	return root.Lstat(name)
}

// contents identify a file or a link.
type contents struct {
	Mode fs.FileMode       `cbor:"mode"`
	Size int64             `cbor:"size"`
	Sum  [sha256.Size]byte `cbor:"sum"`
}

// isAt reports whether the file or link at name has these contents.
func (c contents) isAt(root *os.Root, name string) (bool, error) {
	info, err := lstatNoLinks(root, name)
	if err != nil || !isFileOrLink(info.Mode()) || plainMode(info.Mode()) != c.Mode {
		return false, ignoreAbsent(err)
	}
	if !info.Mode().IsRegular() {
		target, err := root.Readlink(name)
		return sha256.Sum256([]byte(filepath.ToSlash(target))) == c.Sum, err
	}
	if info.Size() != c.Size {
		return false, nil
	}
	file, err := root.OpenFile(name, os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return false, err
	}
	defer file.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, io.LimitReader(file, c.Size+1))
	return [sha256.Size]byte(sum.Sum(nil)) == c.Sum, err
}

// mustBeAt is like isAt, but returns ErrConflict for other contents.
func (c contents) mustBeAt(root *os.Root, name string) error {
	same, err := c.isAt(root, name)
	if err == nil && !same {
		return ErrConflict
	}
	return err
}

// An owner is a file's user and group. When root applies changes, the files must still belong to the checkout's user.
type owner struct {
	UID int `cbor:"uid"`
	GID int `cbor:"gid"`
}

func ownerOf(info fs.FileInfo) owner {
	uid, gid := fileops.Owner(info)
	return owner{uid, gid}
}

// chown gives the file at name to o, if this process is privileged.
func (o owner) chown(root *os.Root, name string) error {
	if !hostfs.Privileged() {
		return nil
	}
	info, err := root.Lstat(name)
	if err != nil || ownerOf(info) == o {
		return err
	}
	return root.Lchown(name, o.UID, o.GID)
}
