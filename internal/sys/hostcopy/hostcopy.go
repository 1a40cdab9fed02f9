// Package hostcopy copies files and directories between the host and a guest that may be hostile.
package hostcopy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A Copier holds the limits on one manager's copies.
type Copier struct {
	// MaxOut bounds the bytes that one copy writes to the host.
	MaxOut int64
	// CheckPath refuses a resolved host path that no copy may read or write.
	CheckPath func(string) error
}

// A Source is an open file or directory on the host.
type Source struct {
	// Path is resolved.
	Path string
	// FileMode is a file's permissions, and zero for a directory.
	FileMode fs.FileMode

	// One of these is set.
	file *os.File
	dir  *os.Root
}

// OpenSource opens a regular file or a directory, which must be closed.
func (c Copier) OpenSource(hostPath string) (*Source, error) {
	info, err := os.Stat(hostPath)
	if err != nil {
		return nil, err
	}
	s := new(Source)
	if s.Path, err = hostfs.Resolve(hostPath); err != nil {
		return nil, err
	}
	if err := c.CheckPath(s.Path); err != nil {
		return nil, err
	}
	switch {
	case info.IsDir():
		s.dir, err = os.OpenRoot(s.Path)
	case info.Mode().IsRegular():
		s.FileMode = info.Mode().Perm()
		s.file, err = os.Open(s.Path)
	default:
		err = &fs.PathError{Op: "copy in", Path: s.Path, Err: fileops.ErrNotRegular}
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Close closes the file or the directory.
func (s *Source) Close() error {
	if s.dir != nil {
		return s.dir.Close()
	}
	return s.file.Close()
}

// CopyTo writes the file to guestPath, or merges the directory's contents into it. It adds the bytes to count.
func (s *Source) CopyTo(ctx context.Context, guest provider.Files, guestPath string, count *atomic.Int64) error {
	if s.dir == nil {
		return guest.Write(ctx, guestPath, Counting(s.file, count), s.FileMode)
	}
	pack := func(ctx context.Context, w io.Writer) error { return filesIn(s.dir).Pack(ctx, ".", w) }
	unpack := func(ctx context.Context, r io.Reader) error { return guest.Unpack(ctx, guestPath, Counting(r, count)) }
	return pipe(ctx, pack, unpack)
}

// CopyOut writes a guest's file, which has mode, to the absolute hostPath, or
// merges a guest's directory into it. It adds the bytes to count.
func (c Copier) CopyOut(
	ctx context.Context, guest provider.Files, guestPath string, mode fs.FileMode, hostPath string, count *atomic.Int64,
) error {
	root, err := c.openTarget(hostPath, mode.IsDir())
	if err != nil {
		return err
	}
	defer root.Close()
	host := filesIn(root)
	if mode.IsDir() {
		pack := func(ctx context.Context, w io.Writer) error { return guest.Pack(ctx, guestPath, w) }
		unpack := func(ctx context.Context, r io.Reader) error {
			return host.UnpackWithin(ctx, ".", Counting(r, count), c.MaxOut)
		}
		return pipe(ctx, pack, unpack)
	}
	r, _, err := guest.Open(ctx, guestPath, 0)
	if err != nil {
		return err
	}
	defer r.Close()
	hostMode := mode.Perm()&^0o022 | 0o400 // only its owner writes it, and can read it
	return host.Write(ctx, filepath.Base(hostPath), &boundedReader{Counting(r, count), c.MaxOut}, hostMode)
}

// openTarget opens the host directory that a copy goes to, or that its one file goes in.
func (c Copier) openTarget(hostPath string, isDir bool) (*os.Root, error) {
	if existing, err := os.Lstat(hostPath); err == nil && existing.Mode()&fs.ModeSymlink != 0 {
		return nil, fmt.Errorf("%s is a link, which a guest may have left; name its target", hostPath)
	}
	dir, name := hostPath, ""
	if !isDir {
		dir, name = filepath.Split(hostPath)
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	dir, err := hostfs.Resolve(dir)
	if err != nil {
		return nil, err
	}
	if err := c.CheckPath(filepath.Join(dir, name)); err != nil {
		return nil, err
	}
	return os.OpenRoot(dir)
}

func filesIn(root *os.Root) fileops.Files {
	return fileops.Files{FS: fileops.Root{Root: root}, Dir: "."}
}

// pipe runs both ends of a copy, and returns the error of the one that failed first.
func pipe(
	ctx context.Context, produce func(context.Context, io.Writer) error, consume func(context.Context, io.Reader) error,
) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	finished := errors.New("finished")
	r, w := io.Pipe()
	produced := make(chan struct{})
	go func() {
		defer close(produced)
		err := produce(ctx, w)
		if err != nil {
			cancel(err)
		}
		w.CloseWithError(err)
	}()
	if err := consume(ctx, r); err != nil {
		cancel(err)
	}
	cancel(finished)
	r.Close()
	<-produced
	if err := context.Cause(ctx); !errors.Is(err, finished) {
		return err
	}
	return nil
}

// Counting returns a reader that adds the bytes which it reads from r to count.
func Counting(r io.Reader, count *atomic.Int64) io.Reader { return countingReader{r, count} }

type countingReader struct {
	io.Reader
	count *atomic.Int64
}

func (r countingReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.count.Add(int64(n))
	return n, err
}

// CountingWriter is like Counting, for a writer.
func CountingWriter(w io.Writer, count *atomic.Int64) io.Writer { return countingWriter{w, count} }

type countingWriter struct {
	io.Writer
	count *atomic.Int64
}

func (w countingWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	w.count.Add(int64(n))
	return n, err
}

// A boundedReader fails where [io.LimitReader] would cut a file short.
type boundedReader struct {
	io.Reader
	left int64
}

func (r *boundedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.left -= int64(n)
	if r.left < 0 {
		return 0, fmt.Errorf("%w: the file is larger than Config.MaxCopyOut", provider.ErrLimit)
	}
	return n, err
}
