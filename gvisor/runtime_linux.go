package gvisor

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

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

	// sidecars is the directory of helper programs that newer releases keep beside runsc.
	sidecars = "gvisor-bin"
	// upgrade is the remedy for whatever an old runsc lacks.
	upgrade = "install a current release of gVisor"

	// sizedOverlay is a trait that has no flag of its own.
	sizedOverlay = "overlay2-size"
	// exactTimes is the flag with which runsc archives its overlay without rounding times.
	exactTimes = "tar-timestamp-resolution"
)

// newProvider returns the container provider for runsc.
func newProvider(opts container.Options) provider.Provider {
	return container.New(container.Runtime{
		Name: name, Isolation: provider.UserKernel, Program: "runsc",
		Install: "install runsc from gVisor's releases on PATH, with any " + sidecars + " directory beside it",
		Inspect: inspect, MissingFeatures: missingFeatures, Adapt: adapt, Trace: trace,
		MaxPersistence: maxPersistence, Mount: mount, Changes: changes,
		ReadExitArchive: splitLayers, Checkpoint: checkpoint,
	}, opts)
}

// flagName matches each flag in the output of `runsc flags`.
var flagName = regexp.MustCompile(`(?m)^  --?([\w-]+)`)

// inspect is [container.Runtime.Inspect]. The options that it returns are runsc's flags, and sizedOverlay.
func inspect(ctx context.Context, binary string) (traits container.Traits, err error) {
	output, err := container.Output(ctx, binary, "--version")
	if err != nil {
		return traits, err
	}
	first, _, _ := strings.Cut(output, "\n")
	version, ok := strings.CutPrefix(first, "runsc version ")
	if !ok {
		return traits, fmt.Errorf("%s is not runsc: --version prints %.80q", binary, first)
	}
	traits.Version = "runsc " + version
	if output, err = container.Output(ctx, binary, "flags"); err != nil {
		return traits, err
	}
	for _, match := range flagName.FindAllStringSubmatch(output, -1) {
		traits.Options = append(traits.Options, match[1])
	}
	if traits.Has("sidecar-release-enforcement-policy") {
		if _, err := os.Stat(filepath.Join(filepath.Dir(binary), sidecars)); err != nil {
			return traits, fmt.Errorf("%s has no %s beside it", binary, sidecars)
		}
	}
	if strings.Contains(output, "size={size}") {
		traits.Options = append(traits.Options, sizedOverlay)
	}
	return traits, nil
}

// missingFeatures is [container.Runtime.MissingFeatures].
func missingFeatures(host container.Host) map[provider.Feature]provider.Obstacle {
	missing := map[provider.Feature]provider.Obstacle{
		provider.ExactMetadata: {Reason: "gVisor passes no FIFO, ACL or file capability on to an overlay on the host"},
		provider.LinuxKernel:   {Reason: "gVisor has a kernel of its own, which lacks a few of Linux's calls"},
		provider.BindSockets:   {Reason: "runsc would open every socket in every bind", Remedy: "use a route, or runc"},
	}
	if !host.Has(sizedOverlay) || !host.Has(exactTimes) {
		missing[provider.DurableFiles] = missingFlag(exactTimes)
		missing[provider.ExactLayers] = missingFlag(exactTimes)
	}
	for feature, option := range map[provider.Feature]string{
		provider.ProtectedInit: "signal-unkillable-policy",
		provider.NewPrivileges: "allow-suid",
		provider.VisibleLimits: exactTimes,
		provider.BindEvents:    exactTimes,
	} {
		if !host.Has(option) {
			missing[feature] = missingFlag(option)
		}
	}
	if host.Has(sizedOverlay) {
		return missing
	}
	// These features have no flag to look for, and were all complete before the sized overlay came.
	unflagged := []provider.Feature{provider.Terminals, provider.Users, provider.ProcessLimit, provider.Egress}
	for _, feature := range unflagged {
		missing[feature] = provider.Obstacle{Reason: "this runsc is too old", Remedy: upgrade}
	}
	if !host.Privileged {
		missing[provider.DiskLimit] = provider.Obstacle{
			Reason: "this runsc cannot bound its overlay", Remedy: upgrade + ", or run as root",
		}
	}
	return missing
}

// maxPersistence is [container.Runtime.MaxPersistence]. Saving anything needs an exact archive of gVisor's overlay.
func maxPersistence(host container.Host) (provider.Persistence, provider.Obstacle) {
	if !host.Has(sizedOverlay) || !host.Has(exactTimes) {
		return provider.Ephemeral, missingFlag(exactTimes)
	}
	return provider.Memory, provider.Obstacle{}
}

// adapt is [container.Runtime.Adapt]. It passes runsc only the flags that the installed release has.
func adapt(l *container.Launch) error {
	// Parts of runsc run under the guest's ids, which may not reach where it is installed.
	l.Plan.Expose = map[string]string{"runsc": l.Binary}
	if dir, err := filepath.EvalSymlinks(filepath.Join(filepath.Dir(l.Binary), sidecars)); err == nil {
		l.Plan.Expose[sidecars] = dir
	} else if !os.IsNotExist(err) {
		return err
	}
	l.Runtime = []string{filepath.Join(supervisor.Stage, "runsc"), "--network=none", "--ignore-cgroups"}
	l.Plan.Expendable = true

	option := func(name, value string) {
		if l.Has(name) {
			l.Runtime = append(l.Runtime, "--"+name+"="+value)
		}
	}
	option("signal-unkillable-policy", "linux")
	option("allow-suid", fmt.Sprint(l.Config.AllowNewPrivileges))
	option("host-settings", "ignore")
	option(exactTimes, "nanoseconds")

	if l.Has(exactTimes) {
		// This capability is over gVisor's kernel only, and the agent keeps it from the workload.
		caps := l.Spec.Process.Capabilities
		for _, set := range []*[]string{&caps.Bounding, &caps.Permitted, &caps.Effective} {
			*set = append(slices.Clone(*set), "CAP_SYS_ADMIN")
		}
		l.LimitsView = agent.MountedByAgent
		l.AnnounceEdits = true
	}
	if l.Config.Resume != nil {
		// runsc would want even the limits on open files to be as they were. What matters has been checked already.
		option("restore-spec-validation", "ignore")
		l.Verb = []string{"restore", "--image-path", supervisor.Memory}
	}

	if !l.Has(sizedOverlay) {
		l.Caveats = append(l.Caveats, "This runsc is too old to show extended attributes and file capabilities.")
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

// missingFlag returns the obstacle of a runsc that is too old to have a flag.
func missingFlag(flag string) provider.Obstacle {
	return provider.Obstacle{Reason: "this runsc has no --" + flag, Remedy: upgrade}
}
