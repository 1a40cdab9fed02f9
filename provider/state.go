package provider

import (
	"context"
	"io"
	"io/fs"
	"time"
)

// Saver is implemented by the instances of an engine that declares more than
// [Ephemeral] persistence.
//
// A sandbox's files are layers, each a record of changes: layer 0 over the image
// and [Config.Base], and layer n over the nth mount.
type Saver interface {
	// Mount shows a tree, copy-on-write, over a directory that exists. The mount's layer gets the number n. If Mount
	// fails, the next mount gets the same number.
	Mount(ctx context.Context, n int, m Mount) error

	// Chown sets the owners and modes of files, whose paths are absolute. It is called only if the engine has [Users],
	// and the host's process could not set the owners in a tree itself.
	Chown(ctx context.Context, files []Entry) error

	// Freeze stops all commands, and makes changes to files wait, until Thaw.
	Freeze(ctx context.Context) error
	// Thaw undoes Freeze.
	Thaw(ctx context.Context) error

	// Walk writes the tree at dir to w, as the guest's root user sees it. The paths in skip are relative to dir, and are
	// left out.
	Walk(ctx context.Context, dir string, skip []string, w TreeWriter) error
	// Changes writes each layer whose number is in layers to the writer given for it.
	Changes(ctx context.Context, layers map[int]TreeWriter) error
}

// A Mount is a tree for a guest to see.
type Mount struct {
	// Tree is a host directory that never changes, and is named for its contents.
	Tree string
	// Source takes the place of Tree for an engine that is [Capabilities.Remote]. SourceID names its contents.
	Source   TreeSource `json:"-"`
	SourceID string     `json:"-"`
	// Guest is the path at which the guest sees the tree.
	Guest string
}

// A TreeSource writes a whole tree to w. It may be called more than once.
type TreeSource func(ctx context.Context, w TreeWriter) error

// A TreeWriter takes a tree: each directory before what it holds, and after each
// regular file its contents. A TreeWriter treats all of its input as hostile.
type TreeWriter interface {
	// Entry starts the next name in the tree.
	Entry(e Entry) error
	// Data adds p to the contents of the current file. Data must not keep p.
	Data(p []byte) error
	// Hole adds size zero bytes, which take no space, to the current file.
	Hole(size int64) error
}

// An Entry is one name in a tree.
type Entry struct {
	// Path has slashes, and is "." for the top.
	Path     string
	Mode     fs.FileMode
	UID, GID uint32
	ModTime  time.Time
	Xattrs   map[string][]byte
	// Target is the target of a symbolic link.
	Target string
	// Major and Minor number a device.
	Major, Minor uint32

	// SameAs is set if this name is a hard link, and is the earlier path of the same file. The other fields are then
	// ignored.
	SameAs string
	// Removed says that a layer hides the name. The other fields are then ignored.
	Removed bool
	// Opaque says that a layer's directory hides the same directory's contents in the layers below.
	Opaque bool
	// Omitted is set when [Saver.Changes] leaves out this name and all below it, so that one fault does not cost the
	// other files. The error says why, and wraps [ErrLimit] if no later attempt can do better. An entry with Omitted may
	// follow the name's own entry and a part of its contents, and then cancels those. The other fields are then ignored.
	Omitted error
}

// Checkpointer is implemented by the instances of an engine that declares
// [Memory] persistence.
type Checkpointer interface {
	// Checkpoint writes a frozen sandbox's memory as files in dir, which is private and in memory, and then calls save.
	// The sandbox keeps running, whatever fails.
	Checkpoint(ctx context.Context, dir string, save func(Checkpoint) error) error
}

// MemoryStreamer is implemented by the instances of an engine that declares [LazyMemory].
type MemoryStreamer interface {
	// StreamsMemory reports whether StreamCheckpoint can take the place of [Checkpointer.Checkpoint] for this instance.
	StreamsMemory() bool
	// StreamCheckpoint writes a frozen sandbox's memory to files that it creates and closes. The result has no Disk. The
	// sandbox keeps running, whatever fails.
	StreamCheckpoint(ctx context.Context, create CreateFunc) (Checkpoint, error)
	// AwaitMemory returns once the instance no longer needs its [Resume.Image].
	AwaitMemory(ctx context.Context) error
}

// A CreateFunc starts a file of a checkpoint. Several files may be written at once.
type CreateFunc func(name string) (io.WriteCloser, error)

// A MemoryImage has the files of a checkpoint, which are decrypted and verified as they are read. It is safe for
// concurrent use.
type MemoryImage interface {
	// Open fails with [fs.ErrNotExist] if the checkpoint has no such file.
	Open(name string) (*io.SectionReader, error)
	// Close says that the engine will read no more, and fails a read that waits. An engine need not call it.
	Close()
}

// A Checkpoint describes the files that a [Checkpointer] wrote.
type Checkpoint struct {
	// Needs is what a host must have in order to resume. Its keys and values are shown in errors.
	Needs map[string]string
	// State is private to the engine, and is kept secret.
	State []byte
	// Disk is the path of one more file to keep, which is too large for a directory in memory, or empty.
	Disk string
	// HoldsChanges says that the checkpoint contains the layers. If so, it resumes over the base and mounts that the
	// sandbox had. If not, it resumes over a base and mounts that include the layers.
	HoldsChanges bool
	// HoldsRootChanges is HoldsChanges for layer 0 alone.
	HoldsRootChanges bool
	// Shared says that a resumed sandbox maps the files, so that clones share their pages.
	Shared bool
}

// Resume asks for a sandbox to continue from a [Checkpoint] that the caller has authenticated.
// The sandbox starts frozen. If the host differs from Needs, the error wraps [ErrIncompatible].
type Resume struct {
	// Needs, State and Shared are those of the checkpoint.
	Needs  map[string]string
	State  []byte
	Shared bool
	// Dir holds the checkpoint's files, which any user who can reach the directory may read. Clones share the directory,
	// so an engine must not change it.
	Dir string
	// Image, if set, takes the place of Dir. If a read fails, the engine must end the sandbox with that error.
	Image MemoryImage `json:"-"`
	// WriteDisk writes the checkpoint's Disk to a new file at path.
	WriteDisk func(ctx context.Context, path string) error
	// Mounts are those that the sandbox had, in their order.
	Mounts []Mount
}

// Salvager is implemented by a [Provider] whose sandboxes' files outlast them.
type Salvager interface {
	// Salvage opens what a sandbox left in dirs.Work when it ended while its [Config.KeepMark] existed. The result must
	// hold every change up to the end, so an engine that cannot be sure of that returns an error. The error wraps
	// [ErrNothingLeft] only if nothing was left, because the caller then deletes dirs.Work. After any other error the
	// caller keeps dirs.Work. Salvage is called after Probe, perhaps in another process than Start, and between two
	// calls of Reclaim.
	Salvage(ctx context.Context, id string, dirs Dirs) (Remains, error)
}

// Remains are the layers of a sandbox that has ended.
type Remains interface {
	// Changes writes layers as [Saver.Changes] does. If the root's layer was lost with the engine, as
	// [Info.VolatileRoot] allows, the error wraps [ErrNothingLeft].
	Changes(ctx context.Context, layers map[int]TreeWriter) error
	// Close releases what Salvage opened.
	Close() error
}
