package tree

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/sandbox/sandbox/internal/store/ownermark"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// ExtractOptions say how much of a tree a directory is to get.
type ExtractOptions struct {
	// Privileged sets owners and capabilities, and makes devices.
	Privileged bool
	// MarkOwners records owners as package ownermark describes, for a process that cannot set them.
	MarkOwners bool
	// Layer writes overlayfs's marks, and leaves out devices, which no guest may open.
	Layer bool
	// Over does to what the directory holds what a layer would, and leaves out devices too.
	Over bool
}

// Extract fills a directory with what produce writes, depth first. Every
// name is made anew, in a directory that is held open, so no link is followed.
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
	// These come last, since a mode could stop the work, and an ACL would be inherited.
	for _, e := range slices.Backward(x.dirs) {
		file, err := top.Open(filepath.FromSlash(e.Path))
		if err == nil {
			err = errors.Join(x.settle(file, e), file.Close())
		}
		if err != nil {
			return At(e.Path, fileops.Cause(err))
		}
	}
	return nil
}

type openDir struct {
	*os.Root
	path string
}

type extractor struct {
	ExtractOptions
	open    []openDir
	dirs    []provider.Entry
	leftOut map[string]bool

	file    *os.File // the one being written
	current provider.Entry
	size    int64
	inHole  bool
}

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
	parent, name := x.open[len(x.open)-1], path.Base(e.Path)
	if !ValidName(name) || Join(parent.path, name) != e.Path || filepath.Base(name) != name {
		return At(e.Path, errors.New("it is out of place, or cannot be a name here"))
	}
	return At(e.Path, fileops.Cause(x.create(parent.Root, name, e)))
}

func (x *extractor) create(parent *os.Root, name string, e provider.Entry) (err error) {
	stays := false
	if x.Over {
		if stays, err = makeWay(parent, name, e); err != nil {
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
		x.current, x.size, x.inHole = e, 0, false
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
		if err == nil {
			x.open, x.dirs = append(x.open, openDir{dir, e.Path}), append(x.dirs, e)
		}
		return err
	case stays:
		return nil
	case e.Mode&fs.ModeSymlink != 0:
		err = parent.Symlink(e.Target, name)
	default:
		err = makeSpecial(parent, name, e)
	}
	if err == nil && x.Privileged {
		err = parent.Lchown(name, int(e.UID), int(e.GID))
	}
	if err == nil && e.Mode&fs.ModeSymlink == 0 {
		err = setModeAt(parent, name, e.Mode)
	}
	if err != nil {
		return err
	}
	if err := setTimeAt(parent, name, e.ModTime); err != nil {
		return err
	}
	if x.needsMark(e) {
		return markOwnerAt(parent, name, ownermark.Owner{UID: e.UID, GID: e.GID})
	}
	return nil
}

// originMark tells an overlay that a directory may hold whiteouts. Without it, one that no other layer has is listed
// as it is, with the names of the removed files. A layer cannot tell which those are, since its image may change.
const originMark = "user.overlay.origin"

func makeWhiteout(parent *os.Root, name string, isInTop bool) error {
	err := makeSpecial(parent, name, provider.Entry{Mode: fs.ModeDevice | fs.ModeCharDevice})
	if err != nil || isInTop { // every layer has the top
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
	return nil // root's overlays do without it
}

func (o ExtractOptions) needsMark(e provider.Entry) bool { return o.MarkOwners && e.UID|e.GID != 0 }

// makeWay removes what has an entry's name, but for a directory that is to be added to, or a mount point.
func makeWay(parent *os.Root, name string, e provider.Entry) (stays bool, _ error) {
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

func (x *extractor) Data(p []byte) error {
	_, err := x.file.WriteAt(p, x.size)
	x.size, x.inHole = x.size+int64(len(p)), false
	return At(x.current.Path, fileops.Cause(err))
}

func (x *extractor) Hole(size int64) error {
	x.size, x.inHole = x.size+size, true
	return nil
}

func (x *extractor) finishFile() (err error) {
	if x.file == nil {
		return nil
	}
	if x.inHole {
		err = x.file.Truncate(x.size)
	}
	if err == nil {
		err = x.settle(x.file, x.current)
	}
	err = errors.Join(fileops.Cause(err), x.file.Close())
	x.file = nil
	return At(x.current.Path, err)
}

// settle sets the owner first, since that clears capabilities and setuid bits.
func (o ExtractOptions) settle(file *os.File, e provider.Entry) error {
	if o.Privileged {
		if err := file.Chown(int(e.UID), int(e.GID)); err != nil {
			return err
		}
	}
	if o.needsMark(e) {
		if err := markOwner(file, ownermark.Owner{UID: e.UID, GID: e.GID}); err != nil {
			return err
		}
	}
	for name, value := range e.Xattrs {
		if o.MarkOwners && name == ownermark.Attribute {
			continue // a guest's user may have set it on another engine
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

// Imitate gives a directory the attributes of another, as an overlay's upper one needs.
func Imitate(dir, model string) error {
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
	marks, err := readXattrs(from, func(name string) bool { return name == ownermark.Attribute })
	if err != nil {
		return err
	}
	if owner, isMarked := ownermark.FromValue(marks[ownermark.Attribute]); isMarked {
		if err := markOwner(to, owner); err != nil {
			return err
		}
	}
	return ExtractOptions{Privileged: true}.settle(to, e)
}
