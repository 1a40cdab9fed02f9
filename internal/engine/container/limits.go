//go:build linux

package container

import (
	"cmp"
	"context"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/limiter"
)

const (
	// agentTasks is room for the agent's threads in a count that has the workload's too.
	agentTasks = 64
	// stuckMargin is how far above its limit a container may be with memory that no kill would free. Files in
	// its tmpfs can grow by about that much between two samples, and it has a while to remove them.
	stuckMargin = 64 << 20
)

// limiterHoldsMemory reports whether the supervisor's limiter takes the place of the memory cgroup.
func (l *Launch) limiterHoldsMemory() bool {
	return l.Config.Limits.Memory > 0 && l.cgroups.Missing[cgroup.Memory] != nil
}

// limiterHoldsTasks reports whether the supervisor's limiter takes the place of the pids cgroup.
func (l *Launch) limiterHoldsTasks() bool {
	return l.Config.Limits.Processes > 0 && l.cgroups.Missing[cgroup.Pids] != nil
}

// createCgroup makes the sandbox's cgroup, with the limits on memory and processes that it can hold.
func (l *Launch) createCgroup(ctx context.Context, awaitPID func() (int, error)) (*cgroup.Group, error) {
	group, err := l.cgroups.Create(ctx, l.Config.ID, l.Config.Dirs.Work, awaitPID)
	if err != nil {
		return nil, err
	}
	if l.Config.Limits.Memory > 0 && !l.limiterHoldsMemory() {
		if err := group.LimitMemory(l.HostMemory); err != nil {
			return nil, err
		}
	}
	if l.Config.Limits.Processes > 0 && !l.limiterHoldsTasks() {
		if err := group.LimitPids(l.HostPids); err != nil {
			return nil, err
		}
	}
	l.Plan.StartIn(group)
	return group, nil
}

// planLimits arranges for the limits that the cgroup will not hold. It must run after [Runtime.Adapt].
func (l *Launch) planLimits() error {
	l.Plan.Limiter = l.limiterConfig()
	if l.limiterHoldsMemory() && l.SharesKernel {
		l.Caveats = append(l.Caveats, "Without a cgroup, the memory limit misses shared memory that the guest "+
			"neither has open nor has mapped, and some of the kernel's own.")
	}
	return l.capProcesses()
}

// limiterConfig returns what the supervisor is to enforce, or nil if the cgroup holds every limit.
func (l *Launch) limiterConfig() *limiter.Config {
	if !l.limiterHoldsMemory() && !l.limiterHoldsTasks() {
		return nil
	}
	cfg := &limiter.Config{SharesKernel: l.SharesKernel}
	if l.limiterHoldsMemory() {
		cfg.Memory = l.limiterMemory(0)
	}
	if l.limiterHoldsTasks() {
		cfg.Tasks = l.HostPids
	}
	if !l.SharesKernel {
		return cfg
	}
	// RLIMIT_NPROC holds each user to HostPids. A guest gets past that only with several users, which a sample
	// must not mistake for one that is at its limit.
	cfg.Tasks *= 2
	for _, mount := range l.Spec.Mounts {
		if mount.Type == "tmpfs" {
			cfg.Tmpfs = append(cfg.Tmpfs, mount.Destination)
		}
	}
	return cfg
}

// limiterMemory returns the limiter's bounds for a limit that is more bytes above the present one.
func (l *Launch) limiterMemory(more int64) limiter.Memory {
	memory := limiter.Memory{Threshold: cmp.Or(l.KillThreshold, l.HostMemory) + more, Ceiling: l.HostMemory + more}
	if l.SharesKernel {
		memory.Ceiling += stuckMargin
	}
	return memory
}

// capProcesses gives the guest a hard RLIMIT_NPROC, where no pids cgroup counts its processes. The agent sets
// only the soft one, which a command can raise. Linux counts in each user namespace apart, so the owner's other
// processes and sandboxes take none of it, and gVisor counts in its own kernel.
func (l *Launch) capProcesses() error {
	limit := l.Config.Limits.Processes
	if limit == 0 || l.SharesKernel && !l.limiterHoldsTasks() {
		return nil
	}
	most := uint64(limit + agentTasks)
	if l.SharesKernel {
		var own unix.Rlimit
		if err := unix.Getrlimit(unix.RLIMIT_NPROC, &own); err != nil {
			return err
		}
		most = min(most, own.Max) // only root could raise it
	}
	rlimit := specs.POSIXRlimit{Type: "RLIMIT_NPROC", Soft: most, Hard: most}
	l.Spec.Process.Rlimits = append(l.Spec.Process.Rlimits, rlimit)
	return nil
}
