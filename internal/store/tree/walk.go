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

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// A Walker reads a directory, and writes its tree. The directory may be hostile, and may be changing.
type Walker struct {
	Copier
	// Skip, if set, says which paths to leave out.
	Skip func(path string) bool
	// Upper says that the directory is an overlay's upper directory, whose whiteouts and opaque marks are to be read.
	Upper bool
	// Prefix, if set, is the path that the top directory gets in the tree.
	Prefix string
	// Partial reports a path that cannot be read as [provider.Entry.Omitted], and goes on. Upper implies Partial.
	Partial bool
	// OwnerMarks takes each file's owner from its mark, as owner marks.
	OwnerMarks bool

	// opaqueMark, if set, takes the place of OpaqueMark.
	opaqueMark string
	to         *watchedWriter
	// firstNames has the first path of each file that has hard links, by device and inode.
	firstNames map[[2]uint64]string
}

// Walk writes the tree of root to the writer to, depth first. It follows no symbolic link.
func (w *Walker) Walk(ctx context.Context, root *os.Root, to provider.TreeWriter) error {
	w.begin(to)
	return w.walkDir(ctx, root, w.top(), 0)
}

// begin resets the walker for a walk that writes to the writer to.
func (w *Walker) begin(to provider.TreeWriter) {
	w.to = &watchedWriter{to: to}
	w.firstNames = map[[2]uint64]string{}
}

// top returns the path of the top directory in the tree.
func (w *Walker) top() string { return cmp.Or(w.Prefix, ".") }

// WalkDir is like Walk, for a directory that is not yet open.
func (w *Walker) WalkDir(ctx context.Context, dir string, to provider.TreeWriter) error {
	root, err := os.OpenRoot(dir + string(filepath.Separator) + ".") // with the dot, a FIFO fails and cannot block
	if err != nil {
		return fileops.Cause(err)
	}
	defer root.Close()
	return w.Walk(ctx, root, to)
}

// walkDir writes the directory dir, which has the given path and depth, and everything under it.
func (w *Walker) walkDir(ctx context.Context, dir *os.Root, path string, depth int) error {
	if depth > MaxDepth {
		return w.omit(ctx, path, ErrTooDeep)
	}
	names, err := w.writeDirEntry(dir, path)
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

// walkName writes the file name, and everything under it. Its directory is dir, which lies at the given depth.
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

// writeDirEntry writes the entry of dir, and returns the names in dir.
func (w *Walker) writeDirEntry(dir *os.Root, path string) ([]string, error) {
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
		return names, w.writeCrowdedDirEntry(e)
	}
	if err != nil {
		return nil, err
	}
	return names, w.to.Entry(e)
}

// Names returns the names in dir, sorted.
func Names(dir *os.Root) ([]string, error) {
	file, err := dir.Open(".")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readNames(file)
}

// readNames returns the names in dir, sorted. So that they cannot fill the memory, it stops after MaxElements names,
// and returns those with errTooManyNames.
func readNames(dir interface{ Readdirnames(int) ([]string, error) }) (names []string, _ error) {
	for len(names) <= MaxElements {
		more, err := dir.Readdirnames(4096)
		names = append(names, more...)
		if errors.Is(err, io.EOF) {
			slices.Sort(names)
			return names, nil
		}
		if err != nil {
			return nil, err
		}
	}
	names = names[:MaxElements]
	slices.Sort(names)
	return names, errTooManyNames
}

var errVanished = errors.New("the file was removed")

// vanished returns errVanished if err says that a file no longer exists, and err otherwise.
func vanished(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return errVanished
	}
	return err
}

// visit writes the file name of dir. If the file is a directory, visit opens and returns it instead.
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
	// For a regular file, writeFile reads the owner again, from the attribute.
	if owner, isMarked := markedOwnerOf(info); isMarked && w.OwnerMarks {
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
		err = w.to.Entry(e)
	default:
		err = w.to.Entry(e)
	}
	if shared && err == nil {
		w.firstNames[inode] = path
	}
	return nil, err
}

// entryOf returns the entry for info, without attributes or a link's target.
func entryOf(path string, info fs.FileInfo) provider.Entry {
	uid, gid := fileops.Owner(info)
	e := provider.Entry{
		Path: path, Mode: info.Mode() & (fs.ModeType | fileops.ModeBits),
		UID: uint32(uid), GID: uint32(gid), ModTime: info.ModTime(),
	}
	if e.Mode&fs.ModeDevice != 0 {
		e.Major, e.Minor = deviceOf(info)
	}
	return e
}

// describe returns the entry and the size of an open file or directory. It turns marks into the entry's fields.
func (w *Walker) describe(path string, file *os.File) (e provider.Entry, size int64, err error) {
	info, err := file.Stat()
	if err != nil {
		return e, 0, err
	}
	e = entryOf(path, info)
	mark := cmp.Or(w.opaqueMark, OpaqueMark)
	e.Xattrs, err = ReadXattrs(file, func(name string) bool { return KeepsXattr(name) || w.Upper && name == mark })
	e.Opaque = info.IsDir() && string(e.Xattrs[mark]) == "y"
	delete(e.Xattrs, mark)
	if owner, isMarked := OwnerFromValue(e.Xattrs[OwnerAttribute]); isMarked && w.OwnerMarks {
		e.UID, e.GID = owner.UID, owner.GID
	}
	delete(e.Xattrs, OwnerAttribute)
	if err != nil {
		return e, 0, err
	}
	return e, info.Size(), CheckXattrs(e.Xattrs)
}

// writeFile writes the regular file name of dir, with its contents.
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
		return errors.New("the file was replaced while it was read")
	}
	if err := w.to.Entry(e); err != nil {
		return err
	}
	err = w.CopyFile(w.to, file, size)
	if ctx.Err() != nil { // the end of ctx closes the file, so err may only be a result of that
		return ctx.Err()
	}
	return err
}

// CopyFile writes the first size bytes of file to w, with its holes.
func (c *Copier) CopyFile(w provider.TreeWriter, file *os.File, size int64) error {
	for at := int64(0); at < size; {
		start, end := at, size
		if size > blockSize && (!c.FindHoles || size > bufferSize) { // for a small file, seeking costs more than reading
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
