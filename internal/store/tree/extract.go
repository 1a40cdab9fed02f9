package tree

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// ExtractOptions say which parts of a tree [Extract] writes, and how.
type ExtractOptions struct {
	// Privileged sets owners and file capabilities, and makes devices.
	Privileged bool
	// MarkOwners records owners as owner marks, for a process that cannot set them.
	MarkOwners bool
	// Layer writes the tree as an overlayfs layer, with whiteouts and opaque marks. It leaves out devices, which no
	// guest may open.
	Layer bool
	// Over applies the tree to the files that the directory already has, as an overlay would show a layer over them.
	// It leaves out devices too.
	Over bool
}

// Extract fills the directory dir with the entries that produce writes, which must come depth first. Every name is
// created anew, in a directory that is held open, so no symbolic link is followed.
func Extract(dir string, opts ExtractOptions, produce func(provider.TreeWriter) error) error {
	top, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	x := &extractor{ExtractOptions: opts, open: []openDir{{top, "."}}, leftOut: map[string]bool{}}
	defer func() {
		x.file.Close() // harmless on nil
		for _, dir := range x.open {
			dir.Close()
		}
	}()
	if err := produce(x); err != nil {
		return err
	}
	if err := x.finishFile(); err != nil {
		return err
	}
	// The directories' attributes come last, since a mode could forbid the writes, and an ACL would be inherited.
	for _, e := range slices.Backward(x.dirs) {
		if err := x.finishDir(top, e); err != nil {
			return At(e.Path, fileops.Cause(err))
		}
	}
	return nil
}

// An openDir is a directory that is being filled, with its path in the tree.
type openDir struct {
	*os.Root
	path string
}

// An extractor is the [provider.TreeWriter] that Extract gives to its producer.
type extractor struct {
	ExtractOptions
	// open holds the directories from the top down to the directory of the last entry.
	open []openDir
	// dirs has the entry of every directory, whose attributes are set at the end.
	dirs []provider.Entry
	// leftOut has the paths that were not created, so that hard links to them are left out too.
	leftOut map[string]bool

	// file is the regular file that is being written, or nil. It has the entry current, and size bytes so far, which
	// end in a hole if inHole is set.
	file    *os.File
	current provider.Entry
	size    int64
	inHole  bool
}

// finishDir sets the attributes of the directory e under top.
func (x *extractor) finishDir(top *os.Root, e provider.Entry) error {
	dir, err := top.Open(filepath.FromSlash(e.Path))
	if err != nil {
		return err
	}
	err = x.setAttributes(dir, e)
	return errors.Join(err, dir.Close())
}

// Entry implements [provider.TreeWriter].
func (x *extractor) Entry(e provider.Entry) error {
	if e.Omitted != nil {
		return At(e.Path, e.Omitted)
	}
	if err := x.finishFile(); err != nil {
		return err
	}
	if e.Path == "." {
		x.dirs = append(x.dirs, e)
		return nil
	}
	for len(x.open) > 1 && x.open[len(x.open)-1].path != path.Dir(e.Path) {
		x.open[len(x.open)-1].Close()
		x.open = x.open[:len(x.open)-1]
	}
	parent := x.open[len(x.open)-1]
	name := path.Base(e.Path)
	if !ValidName(name) || Join(parent.path, name) != e.Path || filepath.Base(name) != name {
		return At(e.Path, errors.New("the entry is out of place, or its name is not valid on this system"))
	}
	return At(e.Path, fileops.Cause(x.create(parent.Root, name, e)))
}

// create makes the entry e under name in the directory parent.
func (x *extractor) create(parent *os.Root, name string, e provider.Entry) (err error) {
	stays := false // whether an existing file keeps the name
	if x.Over {
		if stays, err = removeExisting(parent, name, e); err != nil {
			return err
		}
	}
	switch {
	case x.leftOut[e.SameAs]:
		return nil
	case e.SameAs != "":
		return x.open[0].Link(filepath.FromSlash(e.SameAs), filepath.FromSlash(e.Path))
	case e.Removed && x.Layer:
		return makeWhiteout(parent, name, path.Dir(e.Path) == ".")
	case e.Removed, e.Mode&fs.ModeDevice != 0 && (x.Layer || x.Over || !x.Privileged):
		x.leftOut[e.Path] = true
		return nil
	case e.Mode.IsRegular():
		x.current = e
		x.size = 0
		x.inHole = false
		flags := os.O_WRONLY | os.O_CREATE | os.O_EXCL
		if stays {
			flags = os.O_WRONLY | os.O_TRUNC
		}
		x.file, err = parent.OpenFile(name, flags, 0o600)
		return err
	case e.Mode.IsDir():
		if err := parent.Mkdir(name, 0o700); err != nil && !stays {
			return err
		}
		dir, err := parent.OpenRoot(name)
		if err != nil {
			return err
		}
		x.open = append(x.open, openDir{dir, e.Path})
		x.dirs = append(x.dirs, e)
		return nil
	case stays:
		return nil
	case e.Mode&fs.ModeSymlink != 0:
		err = parent.Symlink(e.Target, name)
	default:
		err = makeSpecial(parent, name, e)
	}
	if err != nil {
		return err
	}
	return x.setAttributesAt(parent, name, e)
}

// setAttributesAt is like setAttributes, for a symbolic link or a special file, which cannot be opened.
func (x *extractor) setAttributesAt(parent *os.Root, name string, e provider.Entry) error {
	if x.Privileged {
		if err := parent.Lchown(name, int(e.UID), int(e.GID)); err != nil {
			return err
		}
	}
	if e.Mode&fs.ModeSymlink == 0 {
		if err := setModeAt(parent, name, e.Mode); err != nil {
			return err
		}
	}
	if err := setTimeAt(parent, name, e.ModTime); err != nil {
		return err
	}
	if x.needsMark(e) {
		return markOwnerAt(parent, name, Owner{UID: e.UID, GID: e.GID})
	}
	return nil
}

// originMark tells an overlay that a directory may hold whiteouts. Without the mark, a directory that no other layer
// has is listed as it is, with the names of the removed files. A layer cannot know which directories those are, since
// its image may change.
const originMark = "user.overlay.origin"

// makeWhiteout makes the device by which a layer says that name is removed, and puts originMark on parent.
func makeWhiteout(parent *os.Root, name string, isInTop bool) error {
	err := makeSpecial(parent, name, provider.Entry{Mode: fs.ModeDevice | fs.ModeCharDevice})
	if err != nil || isInTop { // every layer has the top directory, so the top needs no mark
		return err
	}
	dir, err := parent.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := setXattr(dir, originMark, nil); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil // an overlay that root mounts does not need the mark
}

// needsMark reports whether e gets an owner mark. A file without a mark belongs to the guest's root.
func (o ExtractOptions) needsMark(e provider.Entry) bool { return o.MarkOwners && e.UID|e.GID != 0 }

// removeExisting removes the file that has the name of the entry e. It reports that the file stays if it is a mount
// point, or a directory that e adds to.
func removeExisting(parent *os.Root, name string, e provider.Entry) (stays bool, _ error) {
	old, err := parent.Lstat(name)
	if err != nil {
		return false, nil //nolint:nilerr // nothing is there, or making the entry will say what is wrong
	}
	if old.IsDir() && e.Mode.IsDir() && !e.Opaque {
		return true, nil
	}
	if err = parent.RemoveAll(name); errors.Is(err, syscall.EBUSY) {
		return true, nil
	}
	return false, err
}

// Data implements [provider.TreeWriter].
func (x *extractor) Data(p []byte) error {
	_, err := x.file.WriteAt(p, x.size)
	x.size += int64(len(p))
	x.inHole = false
	return At(x.current.Path, fileops.Cause(err))
}

// Hole implements [provider.TreeWriter].
func (x *extractor) Hole(size int64) error {
	x.size += size
	x.inHole = true
	return nil
}

// finishFile completes and closes the regular file that is being written, if there is one.
func (x *extractor) finishFile() error {
	if x.file == nil {
		return nil
	}
	err := x.setSizeAndAttributes()
	closeErr := x.file.Close()
	x.file = nil
	return At(x.current.Path, errors.Join(fileops.Cause(err), closeErr))
}

// setSizeAndAttributes extends the current file over a hole at its end, and sets its attributes.
func (x *extractor) setSizeAndAttributes() error {
	if x.inHole {
		if err := x.file.Truncate(x.size); err != nil {
			return err
		}
	}
	return x.setAttributes(x.file, x.current)
}

// setAttributes gives file the owner, extended attributes, mode and time of e. The owner comes first, since a change
// of owner clears capabilities and setuid bits.
func (o ExtractOptions) setAttributes(file *os.File, e provider.Entry) error {
	if o.Privileged {
		if err := file.Chown(int(e.UID), int(e.GID)); err != nil {
			return err
		}
	}
	if o.needsMark(e) {
		if err := markOwner(file, Owner{UID: e.UID, GID: e.GID}); err != nil {
			return err
		}
	}
	for name, value := range e.Xattrs {
		if o.MarkOwners && name == OwnerAttribute {
			continue // a guest may have set this attribute on another engine
		}
		if KeepsXattr(name) && (o.Privileged || name != "security.capability") {
			if err := setXattr(file, name, value); err != nil {
				return err
			}
		}
	}
	if e.Opaque && o.Layer {
		if err := setXattr(file, OpaqueMark, []byte("y")); err != nil {
			return err
		}
	}
	if err := file.Chmod(e.Mode & fileops.ModeBits); err != nil {
		return err
	}
	return setTime(file, e.ModTime)
}

// CopyDirAttributes gives the directory dir the attributes of the directory model. An overlay's upper directory needs
// those of the lower one, since the overlay shows the upper's.
func CopyDirAttributes(dir, model string) error {
	from, err := os.Open(model)
	if err != nil {
		return err
	}
	defer from.Close()
	e, _, err := new(Walker).describe(".", from)
	if err != nil {
		return err
	}
	to, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer to.Close()
	marks, err := ReadXattrs(from, func(name string) bool { return name == OwnerAttribute })
	if err != nil {
		return err
	}
	if owner, isMarked := OwnerFromValue(marks[OwnerAttribute]); isMarked {
		if err := markOwner(to, owner); err != nil {
			return err
		}
	}
	return ExtractOptions{Privileged: true}.setAttributes(to, e)
}
