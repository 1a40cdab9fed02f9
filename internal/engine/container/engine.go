//go:build linux

package container

import (
	"context"
	"encoding/json"
	"io"
	"slices"
	"sync"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// A Runtime is how one OCI runtime differs from another.
type Runtime struct {
	Name      string
	Isolation provider.Isolation
	// Program is looked for on PATH, and Install is the remedy if it is absent.
	Program, Install string

	// Inspect asks the binary about itself. The answer is cached on disk.
	Inspect func(ctx context.Context, binary string) (Traits, error)
	// Lacks explains the features, of those that a container can have, that
	// this runtime does not have on a host.
	Lacks func(Host) map[provider.Feature]provider.Obstacle
	// Adapt completes a launch.
	Adapt func(*Launch) error
	// Trace comes just before a launch whose Config has an Observe.
	Trace func(*Launch) (Tracer, error)

	// FindHelper, if set, returns the path of a program that checkpoints need, or "".
	// A probe tries it, and InstallHelper is the remedy if that fails.
	FindHelper    func() string
	InstallHelper string
	// Keeps says how much can be saved on a host, and why not more.
	Keeps func(Host) (provider.Persistence, provider.Obstacle)
	// Mount and Changes are as in [provider.Saver].
	Mount   func(context.Context, *Guest, supervisor.Mount) error
	Changes func(context.Context, *Guest, map[int]provider.TreeWriter) error
	// ReadWill is Changes for the output of the plan's [supervisor.Will], if Adapt gives that a Dump.
	// It holds the layers that the runtime keeps.
	ReadWill func(io.Reader, map[int]provider.TreeWriter) error
	// Checkpoint writes a guest's memory into dir. Its State must be JSON.
	Checkpoint func(ctx context.Context, g *Guest, dir string) (provider.Checkpoint, error)
}

// Traits are what a binary says about itself.
type Traits struct {
	Version string
	Options []string
}

// Has reports whether the binary has an option.
func (t Traits) Has(option string) bool { return slices.Contains(t.Options, option) }

// Host is what a probe found.
type Host struct {
	Binary, Helper string
	Traits
	// Privileged is true for the host's real root.
	Privileged bool

	agent   string
	cgroups cgroup.Parent
	caps    provider.Capabilities
}

// A Launch is a sandbox about to start.
type Launch struct {
	Host
	Config provider.Config
	Spec   *specs.Spec
	Plan   *supervisor.Plan

	// Runtime is the binary with its global options, and Verb how it is to start
	// the guest, unless Adapt sets Plan.Command itself.
	Runtime, Verb []string
	// Resumed is the State of the checkpoint that Config.Resume names.
	Resumed json.RawMessage
	// SharesKernel says that a checkpoint depends on the host's.
	SharesKernel bool

	// Caveats are the runtime's own.
	Caveats []string
	// RuntimeKeepsMounts says that the mounts are a part of the root that the runtime keeps. See [supervisor.Plan.RuntimeKeepsRoot].
	RuntimeKeepsMounts bool
	// LastSlot is the highest [supervisor.Mount.Slot] that the guest has been given.
	LastSlot int
	// HostMemory and HostPids are the cgroup's limits, with the runtime's own needs.
	HostMemory int64
	HostPids   int
	// ShedAbove, if set, is the use of memory at which the host has the agent
	// kill a process, because the guest's kernel would not.
	ShedAbove int64

	image *image.Image
	// mounts are those that the guest has, in their order. Only [Guest.Mount] adds to them.
	mounts       []supervisor.Mount
	isDiskSynced bool
}

// Command returns the runtime's command for acting on this guest.
func (l *Launch) Command(args ...string) []string {
	return slices.Concat(l.Runtime, []string{"--root", supervisor.RuntimeRoot}, args, []string{l.Config.ID})
}

// New returns the provider for a runtime.
func New(runtime Runtime, opts Options) provider.Provider {
	return &engine{runtime: runtime, opts: opts, hosts: map[string]*Host{}}
}

type engine struct {
	runtime Runtime
	opts    Options

	mu    sync.Mutex
	hosts map[string]*Host // by cache directory, where the agent may be
}

func (e *engine) Name() string                  { return e.runtime.Name }
func (e *engine) Isolation() provider.Isolation { return e.runtime.Isolation }

func (e *engine) Reclaim(ctx context.Context, dirs provider.Dirs) error {
	return supervisor.Reclaim(ctx, dirs.Work)
}
