package provider

import (
	"fmt"
	"slices"
	"strings"
)

// Capabilities is what an engine was found able to do on this host.
type Capabilities struct {
	// Persistence is the most that the engine can keep.
	Persistence Persistence `json:"persistence"`
	// NoMorePersistence explains why Persistence is less than [Memory].
	NoMorePersistence Obstacle `json:"noMorePersistence,omitzero"`
	// NoMemoryWithContainers, if set, explains why a sandbox that requires [Containers] can keep only its [Filesystem].
	NoMemoryWithContainers Obstacle `json:"noMemoryWithContainers,omitzero"`
	// Version is the version of the engine.
	Version string `json:"version"`
	// Features are those that the engine declares.
	Features []Feature `json:"features"`
	// Remote says that the engine's sandboxes run on other machines. They take none of this machine's memory or
	// processors, and cannot see its directories.
	Remote bool `json:"remote,omitzero"`
	// Arch, if set, is the GOARCH of those machines. By default it is this machine's.
	Arch string `json:"arch,omitzero"`
	// Missing explains the absence of features that a user might expect.
	Missing map[Feature]Obstacle `json:"missing,omitzero"`
}

// Has reports whether the engine declares f.
func (c Capabilities) Has(f Feature) bool { return slices.Contains(c.Features, f) }

// A Feature is something that not every engine can do on every host.
type Feature string

// The kinds of image that an engine runs.
const (
	// OCIImages come from a registry, an OCI layout or a Docker archive.
	OCIImages Feature = "oci-images"
	// DirImages are root filesystems in a host directory.
	DirImages Feature = "dir-images"
	// HostImage is the host's installed programs.
	HostImage Feature = "host-image"
	// WasmImages are WASI commands.
	WasmImages Feature = "wasm-images"
)

// What a guest can do.
const (
	// Subprocesses means that a command can start others.
	Subprocesses Feature = "subprocesses"
	// Signals other than SIGKILL can be sent.
	Signals Feature = "signals"
	// Terminals can be given to commands.
	Terminals Feature = "terminals"
	// Users means that commands can run as any user.
	Users Feature = "users"
	// Ports in the guest can be dialled.
	Ports Feature = "ports"
	// Egress means that the guest can connect out, through a gateway.
	Egress Feature = "egress"
	// Binds show host directories and files in the guest.
	Binds Feature = "binds"
	// NewPrivileges lets setuid programs work, on request.
	NewPrivileges Feature = "new-privileges"
	// Containers lets a container engine in the image, such as dockerd, work. Unlike other features it changes the
	// sandbox that requires it: see [Config.Containers].
	Containers Feature = "containers"
	// ProtectedInit means that no signal from the guest ends the sandbox.
	ProtectedInit Feature = "protected-init"
	// GPUs can be attached.
	GPUs Feature = "gpus"
	// CopyOnWrite means that mounting a tree copies nothing, whatever the tree's size. Without this feature a mount is
	// an ordinary directory, which replaces what was at its path.
	CopyOnWrite Feature = "copy-on-write"
)

// How far a guest is an ordinary Linux machine.
const (
	// VisibleLimits means that a guest finds its own memory and CPU limits in /proc/meminfo, /proc/cpuinfo and
	// /sys/fs/cgroup, also after a resize.
	VisibleLimits Feature = "visible-limits"
	// LinuxKernel means that Linux itself answers a guest's system calls, and not an imitation of it.
	LinuxKernel Feature = "linux-kernel"
	// BindEvents means that inotify in a guest reports the host's changes in a bind.
	BindEvents Feature = "bind-events"
	// BindSockets means that a bind can have [Bind.Sockets].
	BindSockets Feature = "bind-sockets"
)

// What becomes of a guest's files.
const (
	// DurableFiles means that what is written to a name, a volume or a workspace outlasts the
	// engine, and that what is synced outlasts a power cut.
	DurableFiles Feature = "durable-files"
	// ExactLayers means that files from a snapshot or a mount act like any others: hard links stay joined when a file is
	// changed, and directories can be renamed.
	ExactLayers Feature = "exact-layers"
	// ExtendedAttributes means that a guest can list and set the "user." attributes of its files.
	ExtendedAttributes Feature = "extended-attributes"
	// ExactMetadata means that, in the files that are kept, a guest can set capabilities and ACLs, FIFOs are saved, and
	// a saved time is to the nanosecond what the guest saw.
	ExactMetadata Feature = "exact-metadata"
)

// LazyMemory means that a guest resumes before its memory has been read, and that no plain image of the memory is ever
// written out. The engine's instances are [MemoryStreamer]s, and it is given a [Resume.Image] where there is one.
const LazyMemory Feature = "lazy-memory"

// The [Limits] that an engine enforces.
const (
	MemoryLimit  Feature = "memory-limit"
	CPULimit     Feature = "cpu-limit"
	ProcessLimit Feature = "process-limit"
	DiskLimit    Feature = "disk-limit"
)

// What can be done to the memory and CPU limits of a running sandbox.
const (
	// Resize means that the limits can be lowered, and raised again.
	Resize Feature = "resize"
	// Growth means that the limits can be raised past those that the sandbox started with.
	Growth Feature = "growth"
)

// Isolation is a set of boundaries between code and the host's kernel. They
// are four kinds, not four grades. The empty set stands for all but Container.
type Isolation uint8

// The boundaries.
const (
	// Container is namespaces, cgroups and seccomp over a shared kernel.
	Container Isolation = 1 << iota
	// UserKernel is a kernel in user space.
	UserKernel
	// MicroVM is a guest kernel under hardware virtualisation.
	MicroVM
	// Wasm is a WebAssembly runtime. Code has no system calls, only the capabilities that it is granted.
	Wasm
)

// isolationNames is indexed by the number of a boundary's bit.
var isolationNames = []string{"container", "user-kernel", "microvm", "wasm"}

// String lists the boundaries with commas, as in "user-kernel,microvm".
func (i Isolation) String() string {
	var names []string
	for bit, name := range isolationNames {
		if i&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	known := Isolation(1)<<len(isolationNames) - 1
	if unknown := i &^ known; unknown != 0 {
		names = append(names, fmt.Sprintf("%#x", uint8(unknown)))
	}
	return strings.Join(names, ",")
}

// MarshalText gives the same text as String.
func (i Isolation) MarshalText() ([]byte, error) { return []byte(i.String()), nil }

// UnmarshalText reads what String writes.
func (i *Isolation) UnmarshalText(text []byte) error {
	var set Isolation
	if len(text) > 0 {
		for name := range strings.SplitSeq(string(text), ",") {
			bit, err := indexOfName("isolation", isolationNames, name)
			if err != nil {
				return err
			}
			set |= 1 << bit
		}
	}
	*i = set
	return nil
}

// Persistence is what survives the end of a sandbox. Each value keeps all that
// the ones before it keep.
type Persistence uint8

// The degrees of persistence.
const (
	// Ephemeral keeps nothing.
	Ephemeral Persistence = iota
	// Directory keeps the mounted directories.
	Directory
	// Filesystem keeps every file.
	Filesystem
	// Memory keeps every file and every running process.
	Memory
)

var persistenceNames = []string{"ephemeral", "directory", "filesystem", "memory"}

// String returns the name of p in lower case, as in "filesystem".
func (p Persistence) String() string {
	if int(p) >= len(persistenceNames) {
		return fmt.Sprintf("Persistence(%d)", uint8(p))
	}
	return persistenceNames[p]
}

// MarshalText gives the same text as String.
func (p Persistence) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads what String writes.
func (p *Persistence) UnmarshalText(text []byte) error {
	index, err := indexOfName("persistence", persistenceNames, string(text))
	if err != nil {
		return err
	}
	*p = Persistence(index)
	return nil
}

// indexOfName returns the index of name in names, ignoring case and surrounding space. The error calls the name a
// "what".
func indexOfName(what string, names []string, name string) (int, error) {
	index := slices.Index(names, strings.ToLower(strings.TrimSpace(name)))
	if index < 0 {
		return 0, fmt.Errorf("unknown %s %q: choose from %s", what, name, strings.Join(names, ", "))
	}
	return index, nil
}
