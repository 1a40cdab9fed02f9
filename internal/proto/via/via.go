// Package via is what the two sides of a remote provider have in common. The near side has the manager. It runs a
// command that reaches a Linux machine, the far side, and runs `sandbox remote` there.
//
// After a greeting, that command's standard streams carry a stream of package tether, and over it the calls of package
// wire. A session is the life of that stream, and has one sandbox at most. docs/protocol.md gives the format.
package via

import (
	"io/fs"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

// These are the calls that the far side has beside an agent's. Bytes that follow a call's arguments are sent with
// [SendChunks], unless they are memory.
const (
	// CallProbe takes an engine's name, and answers with a [Probed].
	CallProbe = "probe"
	// CallCreate takes a [Sandbox], and makes it the session's.
	CallCreate = "create"
	// CallSalvage takes a [Sandbox] that has ended, and makes it the session's. It answers with the number of layers.
	CallSalvage = "salvage"
	// CallEnd takes an [End].
	CallEnd = "end"

	// CallFindTree takes a [Tree], and answers with its path, which is empty if the far side does not have it.
	CallFindTree = "find-tree"
	// CallPutTree takes a [Tree] and its stream, and answers with its path.
	CallPutTree = "put-tree"
	// CallPutMemory takes what [SendMemory] sends.
	CallPutMemory = "put-memory"
	// CallPutDisk follows an [Event] that wants it, and takes what [SendDisk] sends.
	CallPutDisk = "put-disk"

	// CallRun takes a [Run], and answers with each [Event].
	CallRun = "run"
	// CallUpload takes an [Upload] and its bytes.
	CallUpload = "upload"
	// CallEgress takes an [Egress].
	CallEgress = "egress"
	// CallResize takes [provider.Limits], and CallMeasure answers with a [provider.Usage].
	CallResize  = "resize"
	CallMeasure = "measure"

	// CallMount takes a [Mount].
	CallMount = "mount"
	// CallFreeze and CallThaw take nothing.
	CallFreeze = "freeze"
	CallThaw   = "thaw"
	// CallWalk takes a [wire.Walk], and CallChanges a layer's number. Each answers with a tree's stream.
	CallWalk    = "walk"
	CallChanges = "changes"
	// CallCheckpoint answers with a [provider.Checkpoint], its memory, its disk if it has one, and [None].
	CallCheckpoint = "checkpoint"
)

// Kinds are the errors that the far side can report, beside those that an agent can.
var Kinds = wire.Kinds{
	"image-not-found": provider.ErrImageNotFound, "bad-image": provider.ErrBadImage,
	"dead": provider.ErrDead, "out-of-memory": provider.ErrOutOfMemory,
	"incompatible": provider.ErrIncompatible, "nothing-left": provider.ErrNothingLeft,
}

// None stands for no arguments, or no result.
type None struct{}

// Probed is what one of the far side's engines can do.
type Probed struct {
	Capabilities provider.Capabilities
	Obstacle     *provider.Obstacle
}

// A Sandbox has the same id on both sides.
type Sandbox struct{ ID, Engine string }

// An End stops a sandbox, whichever session has it, and deletes its files unless Keep is set.
type End struct {
	Sandbox
	Keep bool
}

// A Tree is a directory that the far side caches.
type Tree struct {
	// Key changes whenever the tree's contents do. If it is empty, the tree is never found again.
	Key string
	// IsLayer says that the tree is a record of changes, or a mount, and not an image.
	IsLayer bool
}

// A Run is a [provider.Config] whose paths are the far side's.
type Run struct {
	Image, ImageID, Base, User, Dir string
	Env                             map[string]string
	Limits                          provider.Limits
	FirstMounts, GPUs               int
	Pull, KeepsRoot, Observes       bool
	AllowNewPrivileges              bool
	Containers                      bool `cbor:",omitzero"`
	Resume                          *Resume
}

// A Resume is a [provider.Resume] whose paths are the far side's.
type Resume struct {
	Needs  map[string]string
	State  []byte
	Shared bool
	Mounts []Mount
}

// A Mount shows the tree at the path Tree as a layer.
type Mount struct {
	Layer       int
	Tree, Guest string
}

// An Event is news of a sandbox, and has one field set. The call fails, with the cause, when the sandbox has ended.
type Event struct {
	Progress  *provider.Progress `cbor:",omitzero"`
	Sighting  *provider.Sighting `cbor:",omitzero"`
	WantsDisk bool               `cbor:",omitzero"`
	Started   *provider.Info     `cbor:",omitzero"`
}

// An Upload is [provider.Files.Write] or, with IsArchive, [provider.Files.Unpack].
type Upload struct {
	User, Path string
	Mode       fs.FileMode
	IsArchive  bool
}

// An Egress has the far side open a stream for each of the guest's connections, as an agent does.
type Egress struct {
	// Authority and Sandbox are as in [provider.Gateway]. Without Authority the connections are only reported.
	Authority []byte
	Sandbox   string
}
