package sandbox

import "github.com/sandbox/sandbox/provider"

// Isolation is a set of boundaries between code and the host's kernel. They are
// four kinds, not four grades. The empty set stands for all but [Container], so
// a shared kernel is used only when it is asked for.
type Isolation = provider.Isolation

// The boundaries.
const (
	Container  = provider.Container  // namespaces, cgroups and seccomp over a shared kernel
	UserKernel = provider.UserKernel // a kernel in user space
	MicroVM    = provider.MicroVM    // a guest kernel under hardware virtualisation
	Wasm       = provider.Wasm       // no system calls, only granted capabilities
)

// Persistence is what survives the end of a sandbox.
type Persistence = provider.Persistence

// The degrees of persistence. Each keeps all that the ones before it keep.
const (
	Ephemeral  = provider.Ephemeral  // nothing
	Directory  = provider.Directory  // the mounted directories
	Filesystem = provider.Filesystem // every file
	Memory     = provider.Memory     // every file and every running process
)

// A Signal has its Linux number, whatever the host's system.
type Signal = provider.Signal

// The signals that are commonly sent. Any other can be given by number.
const (
	SIGHUP  = provider.SIGHUP
	SIGINT  = provider.SIGINT
	SIGQUIT = provider.SIGQUIT
	SIGKILL = provider.SIGKILL
	SIGUSR1 = provider.SIGUSR1
	SIGUSR2 = provider.SIGUSR2
	SIGTERM = provider.SIGTERM
	SIGCONT = provider.SIGCONT
	SIGSTOP = provider.SIGSTOP
)

// The kinds of [FileEvent].
const (
	FileCreated     = provider.FileCreated
	FileWritten     = provider.FileWritten
	FileRemoved     = provider.FileRemoved
	FileRenamed     = provider.FileRenamed
	FileModeChanged = provider.FileModeChanged
)

type (
	// Limits bound what a sandbox takes from the host.
	Limits = provider.Limits
	// Usage is what a sandbox takes from the host.
	Usage = provider.Usage
	// A Bind shows a host directory inside the sandbox.
	Bind = provider.Bind
	// Progress is one step of work on an image or a snapshot.
	Progress = provider.Progress

	// A Provider starts sandboxes on one engine. Each engine's package has a New.
	Provider = provider.Provider
	// A Feature is something that not every engine can do on every host. Package provider lists them.
	Feature = provider.Feature
	// Capabilities is what an engine was found able to do on this host.
	Capabilities = provider.Capabilities
	// An Obstacle is why an engine cannot do something, and the remedy.
	Obstacle = provider.Obstacle

	// A ProcessID names a command within its sandbox. It is never reused.
	ProcessID = provider.ProcessID
	// ProcessInfo describes a command that was started.
	ProcessInfo = provider.ProcessInfo
	// Exit is how a process ended.
	Exit = provider.Exit
	// WindowSize is a terminal's size in characters.
	WindowSize = provider.WindowSize

	// FileInfo describes a file in the guest.
	FileInfo = provider.FileInfo
	// A Watcher yields the changes in a directory.
	Watcher = provider.Watcher
	// A FileEvent is something that happened to a file.
	FileEvent = provider.FileEvent
	// FileOp is the kind of a [FileEvent].
	FileOp = provider.FileOp
)
