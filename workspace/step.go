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

// A step is one atomic change to the checkout. Whether it was taken shows in the files.
type step struct {
	Do    move     `cbor:"do"`
	Path  string   `cbor:"path"`
	Slot  string   `cbor:"slot"`
	Holds contents `cbor:"holds"`
	Owner owner    `cbor:"owner"`
}

// A move is stored as its number.
type move int

const (
	takeOut   move = 1
	putIn     move = 2
	removeDir move = 3
	makeDir   move = 4
)

func (j *journal) take(s step) error {
	slot := j.Stage + "/" + s.Slot
	switch s.Do {
	case takeOut:
		if info, err := lstatDirectly(j.root, s.Path); err != nil || info.IsDir() {
			return ErrConflict
		}
		if err := j.root.Rename(s.Path, slot); err != nil {
			return err
		}
		// Only now can no editor save over it unseen.
		return s.Holds.mustBeAt(j.root, slot)
	case putIn:
		return j.moveIn(slot, s.Path)
	case removeDir:
		if info, err := lstatDirectly(j.root, s.Path); err != nil || !info.IsDir() {
			return ErrConflict
		}
		return conflictIfTaken(j.root.Remove(s.Path))
	}
	return j.makeDir(s)
}

func (j *journal) undo(s step) error {
	slot := j.Stage + "/" + s.Slot
	_, slotErr := j.root.Lstat(slot)
	info, err := lstatDirectly(j.root, s.Path)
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
		return j.root.WriteFile(slot, nil, 0o600) // or the old file, once back, would look like an edit of the new
	case s.Do == removeDir && !inPlace:
		if err := j.makeDir(s); err != nil {
			return err
		}
		return j.root.Chmod(s.Path, s.Holds.Mode&fileops.ModeBits)
	case s.Do == makeDir && inPlace && info.IsDir():
		if err := j.root.Remove(s.Path); !errors.Is(err, fs.ErrExist) { // else it has other files by now
			return err
		}
	}
	return nil
}

// checkFree fails unless a name is unused, in a directory that no link leads to.
func (j *journal) checkFree(name string) error {
	if dir, err := lstatDirectly(j.root, path.Dir(name)); err != nil || !dir.IsDir() {
		return ErrConflict
	}
	_, err := j.root.Lstat(name)
	if err == nil {
		return ErrConflict
	}
	return ignoreAbsent(err)
}

func (j *journal) moveIn(slot, name string) error {
	if err := j.checkFree(name); err != nil {
		return err
	}
	checkpoint()
	return conflictIfTaken(renameToFree(j.root, slot, name))
}

func (j *journal) makeDir(s step) error {
	if err := j.checkFree(s.Path); err != nil {
		return err
	}
	if err := j.root.Mkdir(s.Path, 0o777); err != nil {
		return conflictIfTaken(err)
	}
	return s.Owner.give(j.root, s.Path)
}

func conflictIfTaken(err error) error {
	if errors.Is(err, fs.ErrExist) {
		return ErrConflict
	}
	return err
}

// lstatDirectly finds nothing behind a link or a file.
func lstatDirectly(root *os.Root, name string) (fs.FileInfo, error) {
	if dir := path.Dir(name); dir != "." {
		if info, err := lstatDirectly(root, dir); err != nil {
			return nil, err
		} else if !info.IsDir() {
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

func (c contents) isAt(root *os.Root, name string) (bool, error) {
	info, err := lstatDirectly(root, name)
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

func (c contents) mustBeAt(root *os.Root, name string) error {
	same, err := c.isAt(root, name)
	if err == nil && !same {
		return ErrConflict
	}
	return err
}

// An owner keeps a checkout its user's when root applies changes to it.
type owner struct {
	UID int `cbor:"uid"`
	GID int `cbor:"gid"`
}

func ownerOf(info fs.FileInfo) owner {
	uid, gid := fileops.Owner(info)
	return owner{uid, gid}
}

func (o owner) give(root *os.Root, name string) error {
	if !hostfs.Privileged() {
		return nil
	}
	info, err := root.Lstat(name)
	if err != nil || ownerOf(info) == o {
		return err
	}
	return root.Lchown(name, o.UID, o.GID)
}
