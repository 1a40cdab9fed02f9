package provider

import (
	"context"
	"io"
	"io/fs"
	"time"
)

// Files is a sandbox's filesystem, as one user sees it. Paths use slashes, are
// relative to the sandbox's directory unless absolute, and resolve inside the
// guest. Errors name the cause; the caller adds the operation and the path.
type Files interface {
	// Open reads a regular file from an offset. The context bounds the reads too.
	Open(ctx context.Context, path string, offset int64) (io.ReadCloser, FileInfo, error)
	// Write replaces a regular file with all of r, or leaves it as it was. It
	// creates missing parents. A zero mode keeps the old one, or gives 0644.
	Write(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error

	Stat(ctx context.Context, path string, followLink bool) (FileInfo, error)
	// List describes a directory's entries, in any order, without following links.
	List(ctx context.Context, path string) ([]FileInfo, error)

	// Mkdir creates a directory and its parents, if they are missing.
	Mkdir(ctx context.Context, path string, mode fs.FileMode) error
	Rename(ctx context.Context, from, to string) error
	// Remove deletes one entry. If recursive, it deletes a tree that may be absent.
	Remove(ctx context.Context, path string, recursive bool) error
	Chmod(ctx context.Context, path string, mode fs.FileMode) error
	// Chown does not follow a link.
	Chown(ctx context.Context, path string, uid, gid int) error
	Symlink(ctx context.Context, target, path string) error
	Link(ctx context.Context, target, path string) error

	// Pack writes a directory's contents as a tar archive, and Unpack merges
	// such an archive into a directory, which it creates if need be.
	Pack(ctx context.Context, dir string, w io.Writer) error
	Unpack(ctx context.Context, dir string, r io.Reader) error

	// Watch reports the changes in a directory that follow its return. The
	// context bounds the start only.
	Watch(ctx context.Context, dir string, recursive bool) (Watcher, error)
}

// AttributeSetter is implemented by [Files] that have extended attributes.
type AttributeSetter interface {
	SetAttribute(ctx context.Context, path, name, value string) error
}

// FileInfo describes a file in the guest.
type FileInfo struct {
	Name     string
	Size     int64
	Mode     fs.FileMode
	ModTime  time.Time
	UID, GID int
	// LinkTarget is set for a symbolic link.
	LinkTarget string
	// Attributes are the extended ones whose names start with "user.", up to 64 KiB, where the engine has them.
	Attributes map[string]string
}

// A Watcher yields the changes in a directory.
type Watcher interface {
	// Next waits for a change. It returns [ErrLimit] if changes were lost
	// because they came faster than they were read.
	Next(ctx context.Context) (FileEvent, error)
	Close() error
}

// A FileEvent is something that happened to a file.
type FileEvent struct {
	// Path is relative to the watched directory.
	Path string
	Op   FileOp
}

// FileOp is the kind of a [FileEvent].
type FileOp string

// The kinds of event. A rename is FileRenamed at the old path and FileCreated at the
// new one; so an atomic write is FileCreated, even over an existing file.
const (
	FileCreated     FileOp = "created"
	FileWritten     FileOp = "written"
	FileRemoved     FileOp = "removed"
	FileRenamed     FileOp = "renamed"
	FileModeChanged FileOp = "mode-changed"
)
