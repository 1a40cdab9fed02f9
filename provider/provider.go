// Package provider is the contract between the sandbox package and an engine.
// Programs that only run code do not need it.
//
// These terms are used throughout. An engine is a technology that isolates code,
// such as gVisor, and a [Provider] is the Go code that drives one. The guest is
// everything inside a sandbox, and the host is the machine outside. A sandbox's
// owner is the process that created it. An engine declares a [Feature] by listing
// the feature in the result of its probe.
//
// A provider is thin. Validation, routing, deadlines, output capture and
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
	"time"
)

// A Provider starts sandboxes on one engine. It must be safe for concurrent use.
type Provider interface {
	// Name identifies the provider to users and in stored state.
	Name() string
	// Isolation is the one boundary that the engine puts around code.
	Isolation() Isolation

	// Probe reports what the engine can do on this host. When the engine cannot run at all, the error should be an
	// [*Obstacle].
	Probe(ctx context.Context, dirs Dirs) (Capabilities, error)

	// Start creates a sandbox. The context bounds creation only. The sandbox
	// must not outlive the calling process, except under [Outliver.SetTerms].
	Start(ctx context.Context, cfg Config) (Instance, error)

	// Reclaim releases whatever a sandbox that used dirs still holds outside dirs.Work. Reclaim is called after a failed
	// Start, after Close, and on behalf of an owner that died, so it must be safe to repeat.
	Reclaim(ctx context.Context, dirs Dirs) error
}

// Relayed is implemented by a [Provider] that drives an engine on another machine, under that engine's name.
type Relayed interface {
	// Via says how the machine is reached. Only a provider with the same answer reclaims what this one started.
	Via() string
}

// Dirs are the private host directories that a provider may use. The caller creates them.
type Dirs struct {
	// Work belongs to one sandbox or probe. The caller removes it after Reclaim.
	Work string
	// Cache outlives the sandbox, and is shared with other sandboxes and processes.
	Cache string
	// State is the directory that contains Work. A provider needs the path only to hide the directory from guests.
	State string
}

// Config describes the sandbox to start.
type Config struct {
	// ID is unique, and safe to use in a file name.
	ID   string
	Dirs Dirs

	// Image is a reference to the image, of a kind that the engine declares.
	Image string
	// Pull asks the registry what the image's tag means now, even if the tag is cached.
	Pull bool
	// ImageID is the [Info.ImageID] of the image that Base was made over, or empty. If Image has another id, Start
	// returns an error that wraps [ErrIncompatible].
	ImageID string
	// Base is a host directory of changes to the image, in overlayfs's format, or empty. The directory never changes,
	// and is named for its contents.
	Base string
	// BaseSource takes the place of Base for an engine that is [Capabilities.Remote]. BaseID names its contents.
	BaseSource TreeSource
	BaseID     string
	// KeepMark is the path of a marker file. If the file exists when the sandbox ends, or when its owner dies, a
	// [Salvager] must leave the guest's changes in Dirs.Work.
	KeepMark string
	// KeepsRoot says that the changes to the image will be saved when the sandbox ends. If KeepsRoot is false, an engine
	// may hold the changes in faster storage that is lost with the engine, and then sets [Info.VolatileRoot].
	KeepsRoot bool
	// FirstMounts is how many mounts the sandbox starts with. An engine that must reserve a slot for each mount needs
	// the number in advance.
	FirstMounts int
	// Outlive is the longest time that [Outliver.SetTerms] will ask for, for an engine that must know that in advance.
	Outlive time.Duration
	// Resume is the saved memory that the sandbox continues from, or nil for a fresh start.
	Resume *Resume
	// Env, User and Dir override those of the image.
	Env  map[string]string
	User string
	Dir  string

	// Limits holds only what the engine must enforce; a zero field is no limit.
	Limits Limits
	// GPUs is how many GPUs to attach.
	GPUs int
	// Binds are the host directories to show in the guest.
	Binds []Bind
	// AllowNewPrivileges lets setuid programs gain privileges.
	AllowNewPrivileges bool
	// Containers gives the guest's root the power over the guest's own kernel that a container engine needs. An engine
	// whose guests share the host's kernel must not declare [Containers].
	Containers bool

	// Progress is called as the preparation of the image advances. It is never nil.
	Progress func(Progress)
	// Observe must, if it is not nil, be called for the programs that start in the guest, until Close returns. A call
	// may be slow.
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
	// Disk bounds the bytes written over the image. Writes to binds do not count.
	Disk int64 `json:"disk,omitzero"`
}

// A Bind shows a host directory, or a single file, inside the sandbox.
type Bind struct {
	// Host is the path on the host. An engine gets an absolute path without symbolic links, and must refuse the
	// bind if a part of the path has since become a link.
	Host string `json:"host"`
	// Guest is the path at which the guest sees it.
	Guest string `json:"guest"`
	// Writable lets the guest change the host's files.
	Writable bool `json:"writable,omitzero"`
	// Sockets lets the guest connect to the host's Unix sockets in the directory, or to Host if that is one. No gate
	// sees what passes over them.
	Sockets bool `json:"sockets,omitzero"`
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
	// Info returns what the engine learned while it started the sandbox.
	Info() Info
	// Processes returns the means to run commands in the sandbox.
	Processes() Processes
	// Files returns the sandbox's filesystem as the given user sees it. An empty user means the sandbox's default user.
	Files(user string) Files

	// Done returns a channel that is closed when the sandbox has ended. From then on every call fails promptly.
	Done() <-chan struct{}
	// Err says why the sandbox ended, once Done is closed. The error wraps [ErrDead].
	Err() error

	// Close ends the sandbox and waits until it has ended, whatever the guest does. Close may be called more than once.
	Close() error
}

// Info is what an engine learned while it started a sandbox.
type Info struct {
	// ImageID identifies the image's content. It is empty for an image that has no such id.
	ImageID string
	// User and Dir are the defaults for commands and files.
	User, Dir string
	// Startup is what the image says to run.
	Startup Startup
	// UID and GID are the numeric ids of User.
	UID, GID uint32
	// Env holds the variables that commands start with, including the image's, so that the audit log can mask the secret
	// ones.
	Env map[string]string
	// Caveats says, in sentences, where the sandbox differs from its image.
	Caveats []string
	// VolatileRoot says that the changes to the image may be lost if the engine dies or the power fails. Changes in
	// mounts are not affected.
	VolatileRoot bool
	// Tracing says how far the reports to [Config.Observe] can be relied on.
	Tracing Tracing
}

// Dialer is implemented by the instances of an engine that declares [Ports].
type Dialer interface {
	// Dial connects to a TCP port on the guest's loopback interface.
	Dial(ctx context.Context, port int) (net.Conn, error)
}
