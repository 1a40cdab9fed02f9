package build

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/therootcompany/xz"

	"github.com/sandbox/sandbox"
)

var errNotArchive = fmt.Errorf("%w: it is not a tar archive", sandbox.ErrInvalid)

// unpackIfArchive is unpack for a file that may be something else. It then reports false, and leaves the file at its
// start.
func (c *copier) unpackIfArchive(ctx context.Context, file *os.File) (isArchive bool, _ error) {
	if err := c.unpack(ctx, file); !errors.Is(err, errNotArchive) {
		return true, err
	}
	_, err := file.Seek(0, io.SeekStart)
	return false, err
}

// unpack writes the contents of a tar archive, which may be compressed, to the destination.
func (c *copier) unpack(ctx context.Context, r io.Reader) error {
	plain, err := decompress(bufio.NewReader(r))
	if err != nil {
		return errNotArchive
	}
	defer plain.Close()
	archive := tar.NewReader(io.LimitReader(plain, 2*c.placer.w.limit)) // for what is skipped, and so is not counted
	header, err := archive.Next()
	if err != nil {
		return errNotArchive
	}
	top, err := c.placer.makeDir(c.Dest)
	if err != nil {
		return err
	}
	for ; err == nil; header, err = archive.Next() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := c.unpackEntry(top, header, archive); err != nil {
			return err
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return fmt.Errorf("%w: the archive is damaged: %w", sandbox.ErrInvalid, err)
}

// unpackEntry writes one entry of an archive. Neither a name nor a link leads above the directory top.
func (c *copier) unpackEntry(top string, header *tar.Header, contents io.Reader) error {
	name := relative(header.Name)
	if header.Typeflag == tar.TypeXGlobalHeader || name == "." || c.selected.isExcluded(name) {
		return nil
	}
	locate := func(name string) (string, error) {
		dir, err := resolveBelow(c.placer, top, path.Dir(name))
		return path.Join(dir, path.Base(name)), err
	}
	dest, err := locate(name)
	if err != nil {
		return err
	}
	e := c.adjusted(entryOf(header))
	if header.Typeflag == tar.TypeLink {
		if e.SameAs, err = locate(relative(header.Linkname)); err != nil {
			return err
		}
	}
	_, err = c.placer.place(dest, e, header.Size, contents)
	return err
}

// decompress undoes gzip, bzip2, XZ or zstd. It returns any other stream as it is.
func decompress(r *bufio.Reader) (io.ReadCloser, error) {
	const maxWindow = 128 << 20
	start, _ := r.Peek(6) // a shorter file is no archive
	switch {
	case bytes.HasPrefix(start, []byte("\x1f\x8b")):
		return gzip.NewReader(r)
	case bytes.HasPrefix(start, []byte("BZh")):
		return io.NopCloser(bzip2.NewReader(r)), nil
	case bytes.HasPrefix(start, []byte("\xfd7zXZ\x00")):
		plain, err := xz.NewReader(r, maxWindow)
		return io.NopCloser(plain), err
	case bytes.HasPrefix(start, []byte("\x28\xb5\x2f\xfd")):
		plain, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return plain.IOReadCloser(), nil
	}
	return io.NopCloser(r), nil
}
