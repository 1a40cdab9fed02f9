// Package fsview shows a guest's directory as a read-only [fs.FS].
package fsview

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// A Source has the operations on a guest's files that a view is made of.
type Source struct {
	Stat, Lstat func(ctx context.Context, path string) (provider.FileInfo, error)
	List        func(ctx context.Context, dir string) ([]provider.FileInfo, error)
	ReadFile    func(ctx context.Context, path string) ([]byte, error)
	// Open streams a file from an offset.
	Open func(ctx context.Context, path string, offset int64) (io.ReadCloser, provider.FileInfo, error)
}

// New returns a view of the guest's directory at dir. The context bounds every use of the view.
func New(ctx context.Context, dir string, files Source) fs.FS { return view{ctx, files, dir} }

type view struct {
	ctx   context.Context // io/fs has no other place for it
	files Source
	dir   string
}

var _ interface {
	fs.ReadDirFS
	fs.ReadFileFS
	fs.ReadLinkFS
	fs.StatFS
} = view{}

// at runs an operation on the guest's path for name, and puts name in its error.
func at[T any](v view, op, name string, run func(context.Context, string) (T, error)) (T, error) {
	var none T
	if !fs.ValidPath(name) {
		return none, &fs.PathError{Op: op, Path: name, Err: fs.ErrInvalid}
	}
	guestPath := v.dir
	if name != "." && v.dir != "" {
		guestPath = strings.TrimSuffix(v.dir, "/") + "/" + name
	}
	value, err := run(v.ctx, guestPath)
	if err != nil {
		return none, &fs.PathError{Op: op, Path: name, Err: fileops.Cause(err)}
	}
	return value, nil
}

func (v view) Open(name string) (fs.File, error) {
	return at(v, "open", name, func(ctx context.Context, guestPath string) (fs.File, error) {
		info, err := v.files.Stat(ctx, guestPath)
		if err != nil {
			return nil, err
		}
		info.Name = path.Base(name)
		if info.Mode.IsDir() {
			return &viewDir{view: v, name: name, info: info}, nil
		}
		file := &viewFile{view: v, guestPath: guestPath, info: info}
		file.stream, _, err = v.files.Open(ctx, guestPath, 0)
		return file, err
	})
}

func (v view) ReadFile(name string) ([]byte, error) { return at(v, "read", name, v.files.ReadFile) }

func (v view) Stat(name string) (fs.FileInfo, error) { return v.describe("stat", name, v.files.Stat) }

func (v view) Lstat(name string) (fs.FileInfo, error) {
	return v.describe("lstat", name, v.files.Lstat)
}

func (v view) describe(
	op, name string, stat func(context.Context, string) (provider.FileInfo, error),
) (fs.FileInfo, error) {
	info, err := at(v, op, name, stat)
	if err != nil {
		return nil, err
	}
	info.Name = path.Base(name)
	return viewInfo{info}, nil
}

func (v view) ReadLink(name string) (string, error) {
	info, err := at(v, "readlink", name, v.files.Lstat)
	if err == nil && info.Mode&fs.ModeSymlink == 0 {
		err = &fs.PathError{Op: "readlink", Path: name, Err: fs.ErrInvalid}
	}
	return info.LinkTarget, err
}

func (v view) ReadDir(name string) ([]fs.DirEntry, error) {
	list, err := at(v, "readdir", name, v.files.List)
	entries := make([]fs.DirEntry, len(list))
	for i, info := range list {
		entries[i] = fs.FileInfoToDirEntry(viewInfo{info})
	}
	return entries, err
}

type viewInfo struct{ info provider.FileInfo }

func (i viewInfo) Name() string       { return i.info.Name }
func (i viewInfo) Size() int64        { return i.info.Size }
func (i viewInfo) Mode() fs.FileMode  { return i.info.Mode }
func (i viewInfo) ModTime() time.Time { return i.info.ModTime }
func (i viewInfo) IsDir() bool        { return i.info.Mode.IsDir() }
func (i viewInfo) Sys() any           { return i.info }

// A viewDir lists its directory at the first ReadDir.
type viewDir struct {
	view view
	name string
	info provider.FileInfo

	// mu guards the rest. entries are those that have not been returned yet.
	mu      sync.Mutex
	listed  bool
	entries []fs.DirEntry
}

func (d *viewDir) Stat() (fs.FileInfo, error) { return viewInfo{d.info}, nil }
func (d *viewDir) Close() error               { return nil }

func (d *viewDir) Read([]byte) (int, error) {
	return 0, &fs.PathError{Op: "read", Path: d.name, Err: syscall.EISDIR}
}

func (d *viewDir) ReadDir(n int) ([]fs.DirEntry, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.listed {
		entries, err := d.view.ReadDir(d.name)
		if err != nil {
			return nil, err
		}
		d.entries = entries
		d.listed = true
	}
	if n > 0 && len(d.entries) == 0 {
		return nil, io.EOF
	}
	if n <= 0 || n > len(d.entries) {
		n = len(d.entries)
	}
	batch := d.entries[:n:n]
	d.entries = d.entries[n:]
	return batch, nil
}

// A viewFile seeks by opening a new stream at the next read.
type viewFile struct {
	view      view
	guestPath string
	info      provider.FileInfo

	// mu guards the rest. stream, if set, is at offset.
	mu     sync.Mutex
	stream io.ReadCloser
	offset int64
	closed bool
}

func (f *viewFile) Stat() (fs.FileInfo, error) { return viewInfo{f.info}, nil }

func (f *viewFile) Read(p []byte) (n int, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return 0, fs.ErrClosed
	}
	if f.stream == nil {
		if f.stream, _, err = f.view.files.Open(f.view.ctx, f.guestPath, f.offset); err != nil {
			return 0, err
		}
	}
	n, err = f.stream.Read(p)
	f.offset += int64(n)
	return n, err
}

func (f *viewFile) ReadAt(p []byte, offset int64) (int, error) {
	stream, _, err := f.view.files.Open(f.view.ctx, f.guestPath, offset)
	if err != nil {
		return 0, err
	}
	defer stream.Close()
	n, err := io.ReadFull(stream, p)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = io.EOF
	}
	return n, err
}

func (f *viewFile) Seek(offset int64, whence int) (int64, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch whence {
	case io.SeekCurrent:
		offset += f.offset
	case io.SeekEnd:
		offset += f.info.Size
	}
	if offset < 0 || whence < io.SeekStart || whence > io.SeekEnd {
		return 0, &fs.PathError{Op: "seek", Path: f.info.Name, Err: fs.ErrInvalid}
	}
	if offset != f.offset {
		f.dropStream()
		f.offset = offset
	}
	return offset, nil
}

func (f *viewFile) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	f.dropStream()
	return nil
}

func (f *viewFile) dropStream() {
	if f.stream != nil {
		f.stream.Close()
		f.stream = nil
	}
}
