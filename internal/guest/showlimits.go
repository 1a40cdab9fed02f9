//go:build linux

package guest

import (
	"context"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest/limitview"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

const (
	// usageInterval is the least time between two measurements of the workload's memory.
	usageInterval = time.Second
	// usageTimeShare makes that interval longer for many processes, so that measuring takes one part in so many.
	usageTimeShare = 200
)

// shownLimits are the limits as the workload sees them.
type shownLimits struct {
	view *limitview.View
	// agentMounts says that the agent, and not the engine, mounts the view and resizes the shared memory.
	agentMounts bool
	// commandStarted wakes showUsage.
	commandStarted chan struct{}
}

// startShowingLimits writes the view of the limits that Setup asks for. A guest that is restored has one already.
func (a *agent) startShowingLimits(shown wire.ShownLimits) error {
	if a.shown.Load() != nil {
		return a.showLimits(shown.Limits)
	}
	cpus, err := a.forker.workloadCPUs()
	if err != nil {
		return err
	}
	view, err := limitview.Create(stub.LimitsDir, shown.Limits, cpus)
	if err != nil {
		return fmt.Errorf("show the limits: %w", err)
	}
	s := &shownLimits{view: view, agentMounts: shown.AgentMounts, commandStarted: make(chan struct{}, 1)}
	a.shown.Store(s)
	go a.showUsage(s)
	switch {
	case !shown.AgentMounts:
		return nil
	case a.forker.pids != nil:
		return stub.CoverDelegatedLimits()
	}
	return stub.CoverLimits()
}

// showLimits shows the workload its new limits, if it was shown the first ones.
func (a *agent) showLimits(limits provider.Limits) error {
	s := a.shown.Load()
	if s == nil {
		return nil
	}
	cpus, err := a.forker.workloadCPUs()
	if err != nil {
		return err
	}
	if err := s.view.SetLimits(limits, cpus); err != nil || !s.agentMounts {
		return err
	}
	return a.resizeSharedMemory(limits.Memory)
}

// resizeSharedMemory fits the shared memory to a memory limit. gVisor accepts a tmpfs's new size and ignores it, so
// there the directory is replaced, provided that it is empty.
func (a *agent) resizeSharedMemory(memory int64) error {
	if err := stub.ResizeSharedMemory(stub.SharedMemoryDir, memory); err != nil {
		return err
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(stub.SharedMemoryDir, &stat); err != nil {
		return err
	}
	blocksWanted := (stub.SharedMemorySize(memory) + stat.Bsize - 1) / stat.Bsize
	if int64(stat.Blocks) == blocksWanted {
		return nil
	}
	return a.whileStopped(func() error {
		if files, err := os.ReadDir(stub.SharedMemoryDir); err != nil || len(files) > 0 {
			return err
		}
		return stub.ReplaceSharedMemory(memory)
	})
}

// noteCommand tells showUsage that the workload has a process.
func (a *agent) noteCommand() {
	if s := a.shown.Load(); s != nil {
		select {
		case s.commandStarted <- struct{}{}:
		default:
		}
	}
}

// showUsage keeps the memory in use up to date for as long as the workload has a process, so an idle agent sleeps.
func (a *agent) showUsage(s *shownLimits) {
	for range s.commandStarted {
		interval := usageInterval
		for hasProcesses := true; hasProcesses; {
			time.Sleep(interval)
			// A full /dev only makes the figure stale. The barrier keeps files of /proc out of a memory snapshot.
			_ = a.barrier.run(context.Background(), func() error {
				began := time.Now()
				living := livingProcesses()
				usage := a.workloadUsage(living)
				hasProcesses = len(living) > 0
				interval = min(max(usageInterval, usageTimeShare*time.Since(began)), time.Minute)
				return s.view.SetUsage(usage)
			})
		}
	}
}

// workloadUsage measures the workload's memory. Without a cgroup it is an estimate, in which a page that several
// processes share may count for each of them.
func (a *agent) workloadUsage(living []livingProcess) (usage limitview.Usage) {
	if a.forker.cgroup != nil {
		counters := a.forker.readCounters("memory.stat")
		return limitview.Usage{Private: int64(counters["anon"]), Shared: int64(counters["shmem"])}
	}
	for _, p := range living {
		var size, resident, fromFiles int64
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p.pid)) // the process may have exited
		_, _ = fmt.Sscan(string(text), &size, &resident, &fromFiles)
		usage.Private += (resident - fromFiles) * int64(os.Getpagesize())
	}
	var stat unix.Statfs_t
	if unix.Statfs(stub.SharedMemoryDir, &stat) == nil {
		usage.Shared = int64(stat.Blocks-stat.Bfree) * stat.Bsize
	}
	return usage
}
