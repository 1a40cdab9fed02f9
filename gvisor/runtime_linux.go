package gvisor

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

const (
	// runtimeMemory is what gVisor and the agent take beside the workload.
	runtimeMemory = 40 << 20
	// headroom is what a guest may gain between two samples of its memory.
	headroom = 256 << 20

	// exactTimes is the flag with which runsc archives its overlay without rounding times.
	exactTimes = "tar-timestamp-resolution"
	// protectedInit is the flag that keeps a guest's root from killing process 1.
	protectedInit = "signal-unkillable-policy"
)

// newProvider returns the container provider for runsc.
func newProvider(opts container.Options) provider.Provider { return container.New(runsc, opts) }

var runsc = container.Runtime{
	Name: name, Isolation: provider.UserKernel, Program: "runsc", Install: install,
	Inspect: inspect, MissingFeatures: missingFeatures, Adapt: adapt, Trace: trace,
	TraceAdopted:   traceAdopted,
	MaxPersistence: maxPersistence, Mount: mount, Changes: changes,
	ReadExitArchive: splitLayers, Checkpoint: checkpoint, CanUseGofer: hasSidecars,
	NoMemoryWithContainers: noMemoryWithContainers,
}

// missingFeatures is [container.Runtime.MissingFeatures].
func missingFeatures(host container.Host) map[provider.Feature]provider.Obstacle {
	missing := map[provider.Feature]provider.Obstacle{
		provider.ExactMetadata: {Reason: "gVisor passes no FIFO, ACL or file capability on to an overlay on the host"},
		provider.LinuxKernel:   {Reason: "gVisor has a kernel of its own, which lacks a few of Linux's calls"},
		provider.BindSockets:   {Reason: "runsc would open every socket in every bind", Remedy: "use a route, or runc"},
	}
	if !host.Has(protectedInit) {
		missing[provider.ProtectedInit] = provider.Obstacle{Reason: "this runsc has no --" + protectedInit, Remedy: install}
	}
	if obstacle := containersObstacle(host); obstacle != nil {
		missing[provider.Containers] = *obstacle
	}
	if isBefore(host.Traits, firstWithAttributes) {
		reason := "gVisor passes extended attributes on from release-" + firstWithAttributes + ".0 on"
		missing[provider.ExtendedAttributes] = provider.Obstacle{Reason: reason, Remedy: install}
	}
	return missing
}

// maxPersistence is [container.Runtime.MaxPersistence].
func maxPersistence(container.Host) (provider.Persistence, provider.Obstacle) {
	return provider.Memory, provider.Obstacle{}
}

// adapt is [container.Runtime.Adapt]. It passes runsc only the flags that the installed release has.
func adapt(l *container.Launch) error {
	if err := exposePrograms(l); err != nil {
		return err
	}
	l.Runtime = []string{
		filepath.Join(supervisor.Stage, "runsc"), "--network=none", "--ignore-cgroups", "--host-settings=ignore",
		fmt.Sprint("--allow-suid=", l.Config.AllowNewPrivileges),
	}
	if l.Has(protectedInit) {
		l.Runtime = append(l.Runtime, "--"+protectedInit+"=linux")
	}
	if l.Has(exactTimes) {
		l.Runtime = append(l.Runtime, "--"+exactTimes+"=nanoseconds")
	}
	if l.Config.Resume != nil {
		// runsc would want even the limits on open files to be as they were. What matters has been checked already.
		l.Runtime = append(l.Runtime, "--restore-spec-validation=ignore")
		l.Verb = []string{"restore", "--image-path", supervisor.Memory}
	}
	// The sentry's own standard error leads nowhere, and runsc's leads to the supervisor's log.
	l.Verb = append([]string{"--panic-log=/proc/self/fd/2"}, l.Verb...)
	l.Plan.Expendable = true

	// This capability is over gVisor's kernel only, and the agent keeps it from the workload.
	caps := l.Spec.Process.Capabilities
	for _, set := range []*[]string{&caps.Bounding, &caps.Permitted, &caps.Effective} {
		*set = append(slices.Clone(*set), "CAP_SYS_ADMIN")
	}
	if l.Config.Containers {
		allowContainers(l)
	}
	l.LimitsView = agent.MountedByAgent
	l.AnnounceEdits = true
	l.SignalResizes = isBefore(l.Traits, firstWithResizeSignal)
	if isBefore(l.Traits, firstWithAttributes) {
		l.Caveats = append(l.Caveats, "This runsc can neither list nor set extended attributes and file capabilities.")
	}

	limits := l.Config.Limits
	if limits.Memory > 0 {
		l.KillThreshold = limits.Memory + runtimeMemory
		l.HostMemory = l.KillThreshold + headroom
	}
	// The guest's kernel counts its processes. Each costs the host a few threads.
	l.HostPids = 4*limits.Processes + 256

	if err := placeLayers(l); err != nil {
		return err
	}
	return configureTrace(l)
}
