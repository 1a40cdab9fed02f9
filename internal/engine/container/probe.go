//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/engine/systemd"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/programs"
	"github.com/sandbox/sandbox/provider"
)

// features are all that a container can have. A probe takes away those that the host or the runtime lacks.
var features = []provider.Feature{
	provider.OCIImages, provider.DirImages, provider.HostImage,
	provider.Subprocesses, provider.Signals, provider.Terminals, provider.Users, provider.Ports, provider.Binds,
	provider.Egress, provider.NewPrivileges, provider.ProtectedInit, provider.CopyOnWrite,
	provider.MemoryLimit, provider.CPULimit, provider.ProcessLimit, provider.DiskLimit, provider.Resize,
	provider.Growth, provider.DurableFiles, provider.ExactLayers, provider.ExactMetadata, provider.ExtendedAttributes,
	provider.VisibleLimits, provider.LinuxKernel, provider.BindEvents, provider.BindSockets, provider.Outlive,
	provider.Containers, provider.LazyMemory,
}

// Probe implements [provider.Provider]. It keeps its result for Start and Salvage.
func (e *engine) Probe(ctx context.Context, dirs provider.Dirs) (provider.Capabilities, error) {
	host, err := e.probe(ctx, dirs)
	if err != nil {
		return provider.Capabilities{}, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.hosts[dirs.Cache] = host
	return host.caps, nil
}

// probedHost returns the Host that Probe found for dirs.
func (e *engine) probedHost(dirs provider.Dirs) (*Host, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if host, ok := e.hosts[dirs.Cache]; ok {
		return host, nil
	}
	return nil, errors.New("the provider has not been probed")
}

// probe finds the runtime and the agent, and what they can do on this machine.
func (e *engine) probe(ctx context.Context, dirs provider.Dirs) (*Host, error) {
	program := cmp.Or(e.opts.Binary, e.runtime.Program)
	binary, isInstalled := programs.Find(program)
	if !isInstalled {
		return nil, &provider.Obstacle{Reason: program + " is not installed", Remedy: e.runtime.Install}
	}
	host := &Host{Binary: binary, Privileged: hostfs.Privileged()}
	if e.runtime.FindHelper != nil {
		host.Helper = e.runtime.FindHelper()
	}
	var err error
	if host.agent, err = agent.Locate(ctx, e.opts.Agent, dirs.Cache); err != nil {
		return nil, err
	}
	if host.Helper != "" { // CRIU cannot restore a guest whose agent's file was replaced while it ran
		if host.agent, err = agent.Pin(host.agent, dirs.Cache); err != nil {
			return nil, err
		}
	}
	if err := supervisor.CheckVisible(binary, host.agent, dirs.Work, dirs.Cache); err != nil {
		return nil, err
	}
	found, err := e.cachedTrials(ctx, host, dirs)
	if err != nil {
		return nil, err
	}
	host.Traits = found.Traits
	host.HasGofer = found.NoGofer == nil
	host.cgroups = systemd.FindCgroups(ctx, e.opts.CgroupParent)
	host.caps = e.capabilities(*host, found)
	return host, nil
}

// capabilities returns what a sandbox can do on host.
func (e *engine) capabilities(host Host, found trialResults) provider.Capabilities {
	missing := map[provider.Feature]provider.Obstacle{
		provider.WasmImages: {Reason: "the engine runs only Linux programs"},
	}
	// The supervisor's limiter stands in for the other controllers.
	if err := host.cgroups.Missing[cgroup.CPU]; err != nil {
		missing[provider.CPULimit] = provider.Obstacle{Reason: err.Error(), Remedy: cgroup.Remedy}
	}
	if found.NoDisk != nil {
		missing[provider.DiskLimit] = *found.NoDisk
	}
	if found.NoGofer != nil {
		missing[provider.LazyMemory] = *found.NoGofer
	}
	if e.runtime.Isolation == provider.Container {
		missing[provider.Containers] = provider.Obstacle{
			Reason: "a container engine would need power over the host's kernel", Remedy: "use gVisor or Firecracker",
		}
	}
	maps.Copy(missing, e.runtime.MissingFeatures(host))
	caps := provider.Capabilities{Version: host.Version, Missing: missing}
	caps.Persistence, caps.NoMorePersistence = e.runtime.MaxPersistence(host)
	caps.NoMemoryWithContainers = e.runtime.NoMemoryWithContainers
	if found.NoMemory != nil {
		caps.Persistence = provider.Filesystem
		caps.NoMorePersistence = *found.NoMemory
	}
	for _, feature := range features {
		if _, isMissing := missing[feature]; !isMissing {
			caps.Features = append(caps.Features, feature)
		}
	}
	return caps
}

// Output runs a runtime's binary, with no environment, and returns all that it prints.
func Output(ctx context.Context, binary string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Env = []string{}
	output, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", cmd, err, output)
	}
	return string(output), nil
}
