package provider

import (
	"context"
	"io/fs"
	"time"
)

// Saver is implemented by the instances of an engine that declares more than
// [Ephemeral] persistence.
//
// A sandbox's files are layers, each a record of changes: layer 0 over the image
// and [Config.Base], and layer n over the nth mount.
type Saver interface {
	// Mount shows a tree, copy-on-write, over a directory that exists. After a
	// failure the number is given to the next mount.
	Mount(ctx context.Context, n int, m Mount) error

	// Chown gives files, by absolute path, their owners and modes. It is called only
	// where an engine has [Users] and the host's process could not set those in a tree.
	Chown(ctx context.Context, files []Entry) error

	// Freeze stops all commands, and makes changes to files wait, until Thaw.
	Freeze(ctx context.Context) error
	Thaw(ctx context.Context) error

	// Walk writes a directory as the guest's root sees it. The paths in skip
	// are relative to it, and are left out.
	Walk(ctx context.Context, dir string, skip []string, w TreeWriter) error
	// Changes writes each of the layers that has a writer.
	Changes(ctx context.Context, layers map[int]TreeWriter) error
}

// A Mount is a tree for a guest to see.
type Mount struct {
	// Tree is a host directory that never changes, and is named for its contents.
	Tree string
	// Source takes the place of Tree for an engine that is [Capabilities.Remote].
	Source TreeSource `json:"-"`
	Guest  string
}

// A TreeSource writes a tree, each time that it is called.
type TreeSource func(ctx context.Context, w TreeWriter) error

// A TreeWriter takes a tree: each directory before what it holds, and after each
// regular file its contents. It trusts none of it.
type TreeWriter interface {
	Entry(e Entry) error
	// Data must not keep p.
	Data(p []byte) error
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
	// Target is a symbolic link's.
	Target string
	// Major and Minor number a device.
	Major, Minor uint32

	// SameAs, if set, is an earlier path of which this is a hard link. No other field counts then.
	SameAs string
	// Removed says that a layer hides the name. No other field counts then.
	Removed bool
	// Opaque says that a layer's directory hides all that lies under it.
	Opaque bool
	// Omitted, if set, is why [Saver.Changes] leaves out the name and all under it, so that one
	// fault does not cost the other files. It wraps [ErrLimit] if no later attempt can do better.
	// It may follow the name's own entry and a part of its contents, which it then takes back.
	// No other field counts then.
	Omitted error
}

// Checkpointer is implemented by the instances of an engine that declares
// [Memory] persistence.
type Checkpointer interface {
	// Checkpoint writes a frozen sandbox's memory as files in dir, which is
	// private and in memory, and calls save. The sandbox lives on, whatever fails.
	Checkpoint(ctx context.Context, dir string, save func(Checkpoint) error) error
}

// A Checkpoint is what an engine says of the files that it wrote.
type Checkpoint struct {
	// Needs is what a host must have in order to resume, in words for an error.
	Needs map[string]string
	// State is the engine's own, and is kept secret.
	State []byte
	// Disk, if set, is one more file to keep, which is too large for memory.
	Disk string
	// HoldsChanges says that the layers are in it. It then resumes over the base
	// and mounts that the sandbox had, and otherwise over ones that include them.
	HoldsChanges bool
	// HoldsRootChanges is HoldsChanges for layer 0 alone.
	HoldsRootChanges bool
	// Shared says that a resumed sandbox maps the files, so that clones share their pages.
	Shared bool
}

// Resume asks for a sandbox to go on from a [Checkpoint], which is authentic. It
// starts frozen. If the host differs from Needs, the error wraps [ErrIncompatible].
type Resume struct {
	Needs map[string]string
	State []byte
	// Dir holds the checkpoint's files, readable to whoever is shown it. Clones share it, so it must not be changed.
	Dir string
	// WriteDisk makes a new file of the checkpoint's Disk.
	WriteDisk func(ctx context.Context, path string) error
	// Mounts are those that the sandbox had, in their order.
	Mounts []Mount
}

// Salvager is implemented by a [Provider] whose sandboxes' files outlast them.
type Salvager interface {
	// Salvage opens what a sandbox left in dirs.Work when it ended under its
	// [Config.KeepMark]. That must hold every change up to the end, so an engine that
	// cannot be sure fails. Only if nothing was left does the error wrap [ErrNothingLeft],
	// for then dirs.Work is deleted. After any other error it is kept.
	// It is called after Probe, perhaps in another process, and between two Reclaims.
	Salvage(ctx context.Context, id string, dirs Dirs) (Remains, error)
}

// Remains are the layers of a sandbox that has ended.
type Remains interface {
	// Changes is as in [Saver]. For a root that went with its engine, as [Info.VolatileRoot]
	// allows, the error wraps [ErrNothingLeft].
	Changes(ctx context.Context, layers map[int]TreeWriter) error
	Close() error
}
