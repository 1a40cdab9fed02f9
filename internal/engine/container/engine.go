//go:build linux

package container

import (
	"context"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/engine/systemd"
	"github.com/sandbox/sandbox/provider"
)

// A Runtime holds the ways in which one OCI runtime differs from another.
type Runtime struct {
	Name      string
	Isolation provider.Isolation
	// Program is looked for on PATH, and Install is the remedy if it is absent.
	Program, Install string

	// Inspect asks the binary about itself, and fails if that cannot be used. The answer is cached on disk.
	Inspect func(ctx context.Context, binary string) (Traits, error)
	// MissingFeatures returns the features that a container can have but this runtime lacks on a host, each with the
	// reason.
	MissingFeatures func(Host) map[provider.Feature]provider.Obstacle
	// Adapt completes the spec, the plan and the command of a Launch.
	Adapt func(*Launch) error
	// Trace returns the Tracer for a Launch whose Config has an Observe. It is called just before the supervisor starts.
	Trace func(*Launch) (Tracer, error)
	// TraceAdopted is Trace for a sandbox that is being adopted, whose Config may have no Observe. It owns stream, which
	// is that of an earlier [StreamTracer], or nil.
	TraceAdopted func(l *Launch, stream *os.File) (Tracer, error)

	// FindHelper, if set, returns the path of a program that checkpoints need, or "".
	// A probe tries that program, and InstallHelper is the remedy if the trial fails.
	FindHelper    func() string
	InstallHelper string
	// CanUseGofer, if set, reports whether the runtime has sidecars, of which one could be package imagegofer. A probe
	// tries that. If [Host.HasGofer] is set, Adapt must put the agent in that sidecar's place.
	CanUseGofer func(Host) bool
	// MaxPersistence returns how much of a sandbox can be saved on a host, and why not more.
	MaxPersistence func(Host) (provider.Persistence, provider.Obstacle)
	// NoMemoryWithContainers is that of [provider.Capabilities].
	NoMemoryWithContainers provider.Obstacle
	// Mount and Changes do the work of the same methods of [provider.Saver].
	Mount   func(context.Context, *Sandbox, supervisor.Mount) error
	Changes func(context.Context, *Sandbox, map[int]provider.TreeWriter) error
	// ReadExitArchive is Changes for a [supervisor.ExitArchiveFile], which holds the layers that the runtime kept. It is
	// needed if Adapt gives the plan a Dump command.
	ReadExitArchive func(io.Reader, map[int]provider.TreeWriter) error
	// Checkpoint writes a guest's memory into dir. The State of its result must be JSON.
	Checkpoint func(ctx context.Context, s *Sandbox, dir string) (provider.Checkpoint, error)
}

// Traits are what a runtime's binary says about itself.
type Traits struct {
	Version string
	Options []string
}

// Has reports whether the binary has an option.
func (t Traits) Has(option string) bool { return slices.Contains(t.Options, option) }

// A Host is what a probe found out about this machine.
type Host struct {
	Binary, Helper string
	Traits
	// Privileged is true for the host's real root.
	Privileged bool
	// HasGofer says that memory is saved and restored through package imagegofer.
	HasGofer bool

	agent   string
	cgroups systemd.Cgroups
	caps    provider.Capabilities
}

// New returns the provider for a runtime.
func New(runtime Runtime, opts Options) provider.Provider {
	return &engine{runtime: runtime, opts: opts, hosts: map[string]*Host{}}
}

// An engine is the [provider.Provider] for one Runtime.
type engine struct {
	runtime Runtime
	opts    Options

	// mu guards hosts, which has the result of each probe by its cache directory, since the agent may be there.
	mu    sync.Mutex
	hosts map[string]*Host
}

func (e *engine) Name() string                  { return e.runtime.Name }
func (e *engine) Isolation() provider.Isolation { return e.runtime.Isolation }

// Reclaim implements [provider.Provider].
func (e *engine) Reclaim(ctx context.Context, dirs provider.Dirs) error {
	return supervisor.Reclaim(ctx, dirs.Work)
}
