package runc

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/sys/programs"
	"github.com/sandbox/sandbox/provider"
)

// runtimeMemory and runtimePids are what the agent, and runc while it starts, take beside the workload.
const (
	runtimeMemory = 16 << 20
	runtimePids   = 64
)

// newProvider returns the container provider for runc.
func newProvider(opts container.Options) provider.Provider {
	return container.New(container.Runtime{
		Name: name, Isolation: provider.Container, Program: "runc", Install: programs.InstallRemedy("runc"),
		Inspect: inspect, MissingFeatures: missingFeatures, Adapt: adapt, Trace: trace,
		TraceAdopted:   traceAdopted,
		MaxPersistence: maxPersistence, Mount: mount, Changes: changes, Checkpoint: checkpoint,
		FindHelper: findCRIU, InstallHelper: installCRIU,
	}, opts)
}

// inspect is [container.Runtime.Inspect].
func inspect(ctx context.Context, binary string) (container.Traits, error) {
	output, err := container.Output(ctx, binary, "--version")
	if err != nil {
		return container.Traits{}, err
	}
	first, _, _ := strings.Cut(output, "\n")
	version, ok := strings.CutPrefix(first, "runc version ")
	if !ok {
		return container.Traits{}, fmt.Errorf("%s is not runc: --version prints %.80q", binary, first)
	}
	return container.Traits{Version: "runc " + version}, nil
}

// missingFeatures is [container.Runtime.MissingFeatures]. With root, runc lacks nothing.
func missingFeatures(host container.Host) map[provider.Feature]provider.Obstacle {
	if host.Privileged {
		return nil
	}
	oneID := provider.Obstacle{Reason: "without root, a container has one user id", Remedy: "run as root"}
	missing := map[provider.Feature]provider.Obstacle{
		provider.Users: oneID, provider.NewPrivileges: oneID,
		provider.ExactLayers: {
			Reason: "only root can mount an overlay with redirects and an index", Remedy: "run as root",
		},
		provider.DiskLimit: {Reason: "only root can mount a disk image", Remedy: "run as root, or use gVisor"},
	}
	if !canOpenTUN() {
		missing[provider.Egress] = provider.Obstacle{
			Reason: "this user may not open " + supervisor.TUN, Remedy: "give it mode 0666, or use gVisor",
		}
	}
	return missing
}

// canOpenTUN reports whether this user may open the device that egress needs.
func canOpenTUN() bool {
	return unix.Access(supervisor.TUN, unix.R_OK|unix.W_OK) == nil
}

// adapt is [container.Runtime.Adapt].
func adapt(l *container.Launch) error {
	linux := l.Spec.Linux
	linux.Namespaces = append(linux.Namespaces, specs.LinuxNamespace{Type: specs.CgroupNamespace})
	linux.Sysctl = stub.Sysctls(int(linux.GIDMappings[0].Size))
	l.FilterSystemCalls()
	l.Plan.CoverSockets = true

	l.Plan.StageTUN = l.Privileged || canOpenTUN()
	if l.Plan.StageTUN {
		l.Spec.Mounts = append(l.Spec.Mounts, specs.Mount{
			Type: "bind", Source: supervisor.StagedTUN, Destination: supervisor.TUN, Options: []string{"bind"},
		})
	}

	// The supervisor has set the flags of each bind, and the kernel locks those. Given any flag, runc 1.1 would try
	// to clear the others.
	isFlag := func(option string) bool { return !strings.HasSuffix(option, "bind") }
	for i, m := range l.Spec.Mounts {
		if m.Type == "bind" {
			l.Spec.Mounts[i].Options = slices.DeleteFunc(m.Options, isFlag)
		}
	}

	limits := l.Config.Limits
	l.HostMemory = limits.Memory + runtimeMemory
	l.HostPids = limits.Processes + runtimePids
	if err := l.PlaceChanges(limits.Disk > 0); err != nil {
		return err
	}
	// A volatile overlay is only worth its risk where the end of a plain one would sync the host's own filesystem.
	l.Plan.VolatileRoot = l.Plan.Upper != "" && !l.KeepsRoot()
	// With --rootless, runc carries on when it finds that it cannot make cgroups.
	l.Runtime = []string{l.Binary, "--rootless=true"}
	l.SharesKernel = true
	l.LimitsView = agent.MountedByEngine
	l.Plan.StartEarly = true
	l.Plan.Pipes = l.Helper != "" && l.Privileged // CRIU cannot dump one end of a socket pair
	l.Plan.FileHandles = l.Plan.Pipes
	if l.Config.Resume != nil {
		return adaptToResume(l)
	}
	return nil
}
