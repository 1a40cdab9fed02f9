package tree

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/sandbox/sandbox/internal/store/ownermark"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// A Walker writes a directory that may be hostile, and may be changing.
type Walker struct {
	Copier
	// Skip, if set, says which paths to leave out.
	Skip func(path string) bool
	// Upper says that the directory is an overlay's upper one, with its marks.
	Upper bool
	// Prefix, if set, is the path of the top.
	Prefix string
	// Partial, which Upper implies, reports a path that cannot be read as [provider.Entry.Omitted], and goes on.
	Partial bool
	// OwnerMarks takes each file's owner from its mark, as package ownermark describes.
	OwnerMarks bool

	// opaqueMark, if set, takes the place of OpaqueMark.
	opaqueMark string
	to         *watchedWriter
	firstNames map[[2]uint64]string
}

// Walk follows no link.
func (w *Walker) Walk(ctx context.Context, root *os.Root, to provider.TreeWriter) error {
	w.begin(to)
	return w.walkDir(ctx, root, w.top(), 0)
}

func (w *Walker) begin(to provider.TreeWriter) {
	w.to, w.firstNames = &watchedWriter{to: to}, map[[2]uint64]string{}
}

func (w *Walker) top() string { return cmp.Or(w.Prefix, ".") }

// WalkDir is Walk for a directory that is not yet open.
func (w *Walker) WalkDir(ctx context.Context, dir string, to provider.TreeWriter) error {
	root, err := os.OpenRoot(dir + string(filepath.Separator) + ".") // which a FIFO cannot stall
	if err != nil {
		return fileops.Cause(err)
	}
	defer root.Close()
	return w.Walk(ctx, root, to)
}

func (w *Walker) walkDir(ctx context.Context, dir *os.Root, path string, depth int) error {
	if depth > MaxDepth {
		return w.omit(ctx, path, ErrTooDeep)
	}
	names, err := w.announceDir(dir, path)
	if err != nil && depth > 0 {
		return w.omit(ctx, path, err)
	}
	if err != nil {
		return At(path, fileops.Cause(err))
	}
	for _, name := range names {
		if err := w.walkName(ctx, dir, name, Join(path, name), depth); err != nil {
			return err
		}
	}
	return nil
}

// walkName writes one name of dir, which lies at the given depth, and all that is under it.
func (w *Walker) walkName(ctx context.Context, dir *os.Root, name, path string, depth int) error {
	if w.Skip != nil && w.Skip(path) || fileops.IsDraft(name) {
		return nil
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	inner, err := w.visit(ctx, dir, name, path)
	if errors.Is(err, errVanished) {
		return nil
	}
	if err != nil {
		return w.omit(ctx, path, err)
	}
	if inner == nil {
		return nil
	}
	defer inner.Close()
	return w.walkDir(ctx, inner, path, depth+1)
}

func (w *Walker) announceDir(dir *os.Root, path string) ([]string, error) {
	file, err := dir.Open(".")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	e, _, err := w.describe(path, file)
	if err != nil {
		return nil, err
	}
	names, err := readNames(file)
	if errors.Is(err, errTooManyNames) && w.isPartial() {
		return names, w.announceCrowdedDir(e)
	}
	if err != nil {
		return nil, err
	}
	return names, w.to.Entry(e)
}

// Names lists a directory, in order.
func Names(dir *os.Root) ([]string, error) {
	file, err := dir.Open(".")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readNames(file)
}

// readNames stops at more than a tree could hold, before they fill the memory.
func readNames(dir interface{ Readdirnames(int) ([]string, error) }) (names []string, _ error) {
	for len(names) <= MaxElements {
		more, err := dir.Readdirnames(4096)
		if names = append(names, more...); errors.Is(err, io.EOF) {
			slices.Sort(names)
			return names, nil
		} else if err != nil {
			return nil, err
		}
	}
	names = names[:MaxElements]
	slices.Sort(names)
	return names, errTooManyNames
}

var errVanished = errors.New("it was removed")

func vanished(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return errVanished
	}
	return err
}

// visit writes an entry, or opens it if it is a directory.
func (w *Walker) visit(ctx context.Context, dir *os.Root, name, path string) (*os.Root, error) {
	info, err := dir.Lstat(name)
	if err != nil {
		return nil, vanished(err)
	}
	if info.IsDir() {
		inner, err := dir.OpenRoot(name + "/.")
		return inner, vanished(err)
	}
	e := entryOf(path, info)
	if w.Upper && e.Mode&fs.ModeCharDevice != 0 && e.Major|e.Minor == 0 {
		return nil, w.to.Entry(provider.Entry{Path: path, Removed: true})
	}
	if owner, isMarked := markedOwnerOf(info); isMarked && w.OwnerMarks { // a regular file is described anew
		e.UID, e.GID = owner.UID, owner.GID
	}
	inode, shared := fileops.SharedInode(info)
	if first := w.firstNames[inode]; shared && first != "" {
		return nil, w.to.Entry(provider.Entry{Path: path, SameAs: first})
	}
	switch e.Mode.Type() {
	case 0:
		err = w.writeFile(ctx, dir, name, path)
	case fs.ModeSymlink:
		if e.Target, err = dir.Readlink(name); err != nil {
			return nil, vanished(err)
		}
		e.Target = filepath.ToSlash(e.Target)
		fallthrough
	default:
		err = w.to.Entry(e)
	}
	if shared && err == nil {
		w.firstNames[inode] = path
	}
	return nil, err
}

func entryOf(path string, info fs.FileInfo) provider.Entry {
	uid, gid := fileops.Owner(info)
	e := provider.Entry{Path: path, Mode: info.Mode() & (fs.ModeType | fileops.ModeBits), UID: uint32(uid), GID: uint32(gid), ModTime: info.ModTime()}
	if e.Mode&fs.ModeDevice != 0 {
		e.Major, e.Minor = deviceOf(info)
	}
	return e
}

func (w *Walker) describe(path string, file *os.File) (e provider.Entry, size int64, err error) {
	info, err := file.Stat()
	if err != nil {
		return e, 0, err
	}
	e = entryOf(path, info)
	mark := cmp.Or(w.opaqueMark, OpaqueMark)
	e.Xattrs, err = readXattrs(file, func(name string) bool { return KeepsXattr(name) || w.Upper && name == mark })
	e.Opaque = info.IsDir() && string(e.Xattrs[mark]) == "y"
	delete(e.Xattrs, mark)
	if owner, isMarked := ownermark.FromValue(e.Xattrs[ownermark.Attribute]); isMarked && w.OwnerMarks {
		e.UID, e.GID = owner.UID, owner.GID
	}
	delete(e.Xattrs, ownermark.Attribute)
	if err != nil {
		return e, 0, err
	}
	return e, info.Size(), CheckXattrs(e.Xattrs)
}

func (w *Walker) writeFile(ctx context.Context, dir *os.Root, name, path string) error {
	file, err := dir.OpenFile(name, os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return vanished(err)
	}
	defer file.Close()
	defer context.AfterFunc(ctx, func() { file.Close() })()
	e, size, err := w.describe(path, file)
	if err != nil {
		return err
	}
	if !e.Mode.IsRegular() {
		return errors.New("it was replaced while it was read")
	}
	if err := w.to.Entry(e); err != nil {
		return err
	}
	if err := w.CopyFile(w.to, file, size); ctx.Err() == nil {
		return err
	}
	return ctx.Err()
}

// CopyFile writes the first size bytes of a file, with its holes.
func (c *Copier) CopyFile(w provider.TreeWriter, file *os.File, size int64) error {
	for at := int64(0); at < size; {
		start, end := at, size
		if size > blockSize && (!c.FindHoles || size > bufferSize) { // asking costs more than one read
			start, end = nextData(file, at, size)
		}
		if start > at {
			if err := w.Hole(start - at); err != nil {
				return err
			}
		}
		if err := c.Copy(w, io.NewSectionReader(file, start, end-start)); err != nil {
			return err
		}
		at = end
	}
	return nil
}
