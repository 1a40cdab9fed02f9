// Package fileops implements [provider.Files] once, over a few primitives. The
// agent gives it the guest's kernel, the wasm engine a confined directory, and
// package sandbox the host's side of a copy.
package fileops

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"
)

// FS is a filesystem with the methods of [os.Root].
type FS interface {
	OpenFile(name string, flag int, perm fs.FileMode) (File, error)
	Stat(name string) (fs.FileInfo, error)
	Lstat(name string) (fs.FileInfo, error)
	Readlink(name string) (string, error)
	Mkdir(name string, perm fs.FileMode) error
	Remove(name string) error
	Rename(from, to string) error
	Chmod(name string, mode fs.FileMode) error
	Lchown(name string, uid, gid int) error
	Chtimes(name string, atime, mtime time.Time) error
	Symlink(target, name string) error
	Link(target, name string) error
}

// An AttributeReader is an [FS] that has extended attributes.
type AttributeReader interface {
	// Attributes gives what it can of [provider.FileInfo.Attributes].
	Attributes(name string) map[string]string
}

// File is an open file with the methods of [os.File].
type File interface {
	io.ReadWriteSeeker
	io.Closer
	Stat() (fs.FileInfo, error)
	Readdirnames(n int) ([]string, error)
}

// Root adapts a host directory.
type Root struct{ *os.Root }

// OpenFile implements [FS].
func (r Root) OpenFile(name string, flag int, perm fs.FileMode) (File, error) {
	file, err := r.Root.OpenFile(name, flag, perm)
	if err != nil {
		return nil, err
	}
	return file, nil
}

// ModeBits are the parts of a mode that can be set.
const ModeBits = fs.ModePerm | fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky

// Cause strips the operation and path from an error of package os.
func Cause(err error) error {
	switch e := err.(type) { //nolint:errorlint // only an outermost wrapper is stripped
	case *fs.PathError:
		return e.Err
	case *os.LinkError:
		return e.Err
	}
	return err
}

// HasOtherNames reports whether a file has more than one hard link.
func HasOtherNames(info fs.FileInfo) bool {
	_, shared := SharedInode(info)
	return shared
}

// join returns dir/name. Unlike path.Join it leaves ".." alone, since only the filesystem knows its meaning.
func join(dir, name string) string {
	if dir == "." {
		return name
	}
	return strings.TrimSuffix(dir, "/") + "/" + name
}

// parent returns name without its last element. Like join, it leaves ".." alone.
func parent(name string) string {
	switch slash := strings.LastIndexByte(strings.TrimRight(name, "/"), '/'); {
	case slash > 0:
		return name[:slash]
	case strings.HasPrefix(name, "/"):
		return "/"
	default:
		return "."
	}
}

// eachName calls visit with the entries of a directory, a batch at a time.
func eachName(ctx context.Context, fsys FS, dir string, visit func(name string) error) error {
	file, err := fsys.OpenFile(dir, os.O_RDONLY|NonBlock, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	for {
		names, err := file.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		for _, name := range names {
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := visit(name); err != nil {
				return err
			}
		}
	}
}

// A contextReader fails once its context has ended.
type contextReader struct {
	ctx context.Context
	io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}
