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
	// Write replaces a regular file with all of r. If Write fails, the file stays as it was. Missing parents are
	// created. A zero mode keeps the old file's mode, or gives a new file 0644.
	Write(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error

	// Stat describes a file. If followLink is set, it describes the target of a symbolic link.
	Stat(ctx context.Context, path string, followLink bool) (FileInfo, error)
	// List describes a directory's entries, in any order, without following links.
	List(ctx context.Context, path string) ([]FileInfo, error)

	// Mkdir creates a directory and its parents, if they are missing.
	Mkdir(ctx context.Context, path string, mode fs.FileMode) error
	// Rename moves a file or a directory.
	Rename(ctx context.Context, from, to string) error
	// Remove deletes one entry. If recursive is set, Remove deletes a whole tree, and a missing path is no error.
	Remove(ctx context.Context, path string, recursive bool) error
	// Chmod sets a file's mode.
	Chmod(ctx context.Context, path string, mode fs.FileMode) error
	// Chown sets a file's owner and group. It does not follow a symbolic link.
	Chown(ctx context.Context, path string, uid, gid int) error
	// Symlink creates path as a symbolic link to target.
	Symlink(ctx context.Context, target, path string) error
	// Link creates path as a hard link to target.
	Link(ctx context.Context, target, path string) error

	// Pack writes a directory's contents to w as a tar archive.
	Pack(ctx context.Context, dir string, w io.Writer) error
	// Unpack merges a tar archive into a directory, and creates the directory if it is missing.
	Unpack(ctx context.Context, dir string, r io.Reader) error

	// Watch reports the changes that are made in a directory after Watch has returned. The context bounds the start
	// only.
	Watch(ctx context.Context, dir string, recursive bool) (Watcher, error)
}

// AttributeSetter is implemented by [Files] that have extended attributes.
type AttributeSetter interface {
	// SetAttribute sets one extended attribute of a file.
	SetAttribute(ctx context.Context, path, name, value string) error
}

// TimeSetter may be implemented by [Files].
type TimeSetter interface {
	// SetModTime sets when a file was last changed and read.
	SetModTime(ctx context.Context, path string, modified time.Time) error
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
	// Attributes holds the extended attributes whose names start with "user.", up to 64 KiB, if the engine has extended
	// attributes.
	Attributes map[string]string
}

// A Watcher yields the changes in a directory.
type Watcher interface {
	// Next waits for a change. It returns [ErrLimit] if changes were lost
	// because they came faster than they were read.
	Next(ctx context.Context) (FileEvent, error)
	// Close stops the watch.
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

// Syncer may be implemented by [Files].
type Syncer interface {
	// Sync makes a file's contents, or a directory's entries, survive a power cut.
	Sync(ctx context.Context, path string) error
}
