// Package provider is the contract between the sandbox package and an engine.
// Programs that only run code do not need it.
//
// An engine is thin. Validation, routing, deadlines, output capture and
// ownership are written once, in package sandbox, so a [Provider] may assume
// that its [Config] is valid and asks only for what its probe declared. An
// engine whose guests run Linux gets a whole [Instance] from package
// provider/agent. Package provider/providertest checks the result.
//
// The interfaces here never gain a method. The contract grows through optional
// interfaces, such as [Dialer], and through new fields whose zero value means
// "as before".
package provider

import (
	"context"
	"net"
)

// A Provider starts sandboxes on one engine. It must be safe for concurrent use.
type Provider interface {
	// Name identifies the provider to users and in stored state.
	Name() string
	// Isolation is the one boundary that the engine puts around code.
	Isolation() Isolation

	// Probe reports what the engine can do on this host. When it can do
	// nothing, the error should be an [*Obstacle].
	Probe(ctx context.Context, dirs Dirs) (Capabilities, error)

	// Start creates a sandbox. The context bounds creation only. The sandbox
	// must not outlive the calling process.
	Start(ctx context.Context, cfg Config) (Instance, error)

	// Reclaim releases whatever a sandbox that used dirs still holds outside
	// dirs.Work. It is called after a failed Start, after Close, and on behalf
	// of an owner that died, so it must be safe to repeat.
	Reclaim(ctx context.Context, dirs Dirs) error
}

// Dirs are the private host directories that a provider may use. They exist.
type Dirs struct {
	// Work belongs to one sandbox or probe. The caller removes it after Reclaim.
	Work string
	// Cache is kept, and is shared with other sandboxes and processes.
	Cache string
	// State holds Work. It is named so that it can be hidden from guests.
	State string
}

// Config describes the sandbox to start.
type Config struct {
	// ID is unique, and safe to use in a file name.
	ID   string
	Dirs Dirs

	Image string
	// Pull asks the registry what a tag means now, even if it is cached.
	Pull bool
	// ImageID, if set, is what [Info.ImageID] must be for Base to fit the image.
	// Another is an error that wraps [ErrIncompatible].
	ImageID string
	// Base, if set, is a host directory of changes to the image, in overlayfs's
	// format. It never changes, and is named for its contents.
	Base string
	// BaseSource takes its place for an engine that is [Capabilities.Remote].
	BaseSource TreeSource
	// KeepMark names a file. If that exists when the sandbox ends, or its owner dies,
	// a [Salvager] is to leave the guest's changes in Dirs.Work.
	KeepMark string
	// KeepsRoot says that the changes to the image are to be saved at the end. Without it, an engine
	// may hold them where they are faster and end with it, and says so in [Info.VolatileRoot].
	KeepsRoot bool
	// FirstMounts is how many mounts the sandbox starts with, for an engine that has little room.
	FirstMounts int
	// Resume, if set, is the memory to go on from.
	Resume *Resume
	// Env, User and Dir override those of the image.
	Env  map[string]string
	User string
	Dir  string

	// Limits holds only what the engine must enforce; a zero field is no limit.
	Limits Limits
	// GPUs is how many to attach.
	GPUs               int
	Binds              []Bind
	AllowNewPrivileges bool

	// Progress, never nil, is told how the preparation of the image advances.
	Progress func(Progress)
	// Observe, if set, is to be told what starts in the guest, until Close returns. It may be slow.
	Observe func(Sighting)
}

// Limits bound what a sandbox takes from the host.
type Limits struct {
	// Memory is in bytes.
	Memory int64 `json:"memory,omitzero"`
	// CPUs may be a fraction.
	CPUs float64 `json:"cpus,omitzero"`
	// Processes counts threads too.
	Processes int `json:"processes,omitzero"`
	// Disk bounds the bytes written over the image. It does not cover binds.
	Disk int64 `json:"disk,omitzero"`
}

// A Bind shows a host directory inside the sandbox.
type Bind struct {
	// Host reaches an engine as an absolute path without symbolic links. The
	// engine must refuse it if it has gained one since.
	Host  string `json:"host"`
	Guest string `json:"guest"`
	// Writable lets the guest change the host's files.
	Writable bool `json:"writable,omitzero"`
}

// Progress is one step of work on an image or a snapshot.
type Progress struct {
	Image string
	// Action is a verb, such as "download", "unpack", "compile" or "save".
	Action string
	// Item names the layer, module or snapshot.
	Item string
	// Done and Total are in bytes. They are equal when the step is complete.
	// Until then, Total is negative if it is not known.
	Done, Total int64
}

// An Instance is a running sandbox. It must be safe for concurrent use.
type Instance interface {
	Info() Info
	Processes() Processes
	// Files acts as the given user, or as the sandbox's own if that is empty.
	Files(user string) Files

	// Done is closed when the sandbox has ended. Err then wraps [ErrDead] and
	// says why, and every call fails promptly.
	Done() <-chan struct{}
	Err() error

	// Close ends the sandbox and waits for it, whatever the guest does. It may
	// be called more than once.
	Close() error
}

// Info is what an engine learned while it started a sandbox.
type Info struct {
	// ImageID names the image's content, where it has such a name.
	ImageID string
	// User and Dir are the defaults for commands and files.
	User, Dir string
	// UID and GID are User's.
	UID, GID uint32
	// Env holds the variables that commands start with, the image's included, so that the log can mask secret ones.
	Env map[string]string
	// Caveats says, in sentences, where the sandbox differs from its image.
	Caveats []string
	// VolatileRoot says that the changes to the image may not outlast the engine or a power cut. Those in mounts do.
	VolatileRoot bool
	// Tracing describes what [Config.Observe] is told.
	Tracing Tracing
}

// Dialer is implemented by the instances of an engine that declares [Ports].
type Dialer interface {
	// Dial connects to a TCP port on the guest's loopback interface.
	Dial(ctx context.Context, port int) (net.Conn, error)
}
