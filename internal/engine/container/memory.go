//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/limiter"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/memwatch"
	"github.com/sandbox/sandbox/provider"
)

const (
	// killRequestTimeout is how long the agent has to kill a process on request.
	killRequestTimeout = 5 * time.Second
	// unlimitedDisk stands for the disk limit of a sandbox that has none.
	unlimitedDisk = 1 << 50
)

// A memoryWatch knows what was killed for lack of memory: by the host's kernel, by the supervisor's limiter, or by
// the agent on request. Where there is a cgroup and the guest's kernel kills nothing, it makes those requests.
type memoryWatch struct {
	*memwatch.Watch
	group      *cgroup.Group
	supervisor *supervisor.Process
	// limiter is nil if the cgroup holds every limit.
	limiter *limiter.Client
	// sharesKernel says that the host's kernel can kill one of the guest's processes and leave the rest.
	sharesKernel bool

	// survived is how many of the kernel's kills the sandbox is known to have outlived.
	survived atomic.Int64
	// isKilling is set from a request to kill a process until the agent answers or the request is given up.
	isKilling atomic.Bool
	// hasGivenUp is set once the watch has ended the sandbox, because kills brought no memory back.
	hasGivenUp atomic.Bool
	// checkpointDir is the directory of a checkpoint, while that counts as the guest's memory.
	checkpointDir atomic.Pointer[string]
}

// newMemoryWatch returns a watch that has not been started.
func newMemoryWatch(l *Launch, group *cgroup.Group, process *supervisor.Process) *memoryWatch {
	return &memoryWatch{
		Watch: memwatch.New(l.KillThreshold), group: group, supervisor: process, limiter: process.Limiter,
		sharesKernel: l.SharesKernel,
	}
}

// start begins to enforce the limits, and returns once they hold. No command may start before that.
func (w *memoryWatch) start(s *Sandbox) error {
	kill := func() { w.askAgentToKill(s) }
	if s.Launch.KillThreshold > 0 && !s.Launch.limiterHoldsMemory() {
		w.GiveUp = func() {
			w.hasGivenUp.Store(true)
			w.supervisor.Stream.Close() // which ends the instance
		}
		go w.Run(s.Done(), w.workloadMemory, kill)
	}
	if w.limiter == nil {
		return nil
	}
	go w.limiter.ServeKillRequests(kill)
	if err := w.limiter.Ready(); err != nil {
		// If the supervisor has ended, the instance's error has what it logged.
		w.supervisor.Stream.Close()
		<-s.Done()
		return errors.Join(s.Err(), err)
	}
	return nil
}

// askAgentToKill has the agent kill the process that holds the most memory.
func (w *memoryWatch) askAgentToKill(s *Sandbox) {
	ctx, cancel := context.WithTimeout(context.Background(), killRequestTimeout)
	defer cancel()
	w.isKilling.Store(true)
	_ = s.KillLargest(ctx) // if no memory comes back, the watch ends the sandbox
	w.isKilling.Store(false)
}

// kills returns how many kills for lack of memory there have been so far.
func (w *memoryWatch) kills() int {
	byKernel := w.group.OOMKills()
	if w.sharesKernel && int64(byKernel) > w.survived.Load() && !w.supervisor.IsDoomed() {
		w.survived.Store(int64(byKernel))
	}
	total := byKernel + w.Kills()
	if w.limiter != nil {
		total += w.limiter.Kills()
	}
	return total
}

// cause returns the limit that ended the sandbox, or nil if none did. The supervisor must have been stopped.
func (w *memoryWatch) cause() error {
	if w.limiter != nil {
		if err := w.limiter.Cause(); err != nil {
			return err
		}
	}
	// A guest's kernel that dies while it is above its limit may have been refused memory, and not killed.
	if w.hasGivenUp.Load() || w.isKilling.Load() || int64(w.group.OOMKills()) > w.survived.Load() {
		return provider.ErrOutOfMemory
	}
	return nil
}

// makeRoomForCheckpoint lets a guest's own kernel write its memory and files into dir, which counts as the
// sandbox's memory. The workload is still held to its limit. undo empties dir.
func (s *Sandbox) makeRoomForCheckpoint(dir string) (undo func() error, _ error) {
	l := s.Launch
	w := s.watch
	if l.KillThreshold == 0 {
		return func() error { return nil }, nil
	}
	setCeiling := func(bytes int64, cannotFree bool) error {
		if l.limiterHoldsMemory() {
			memory := limiter.Memory{Threshold: l.KillThreshold, Ceiling: bytes, CannotFree: cannotFree}
			return w.limiter.SetMemory(memory)
		}
		w.SetCannotFree(cannotFree)
		return w.group.LimitMemory(bytes)
	}
	undo = func() error {
		defer w.checkpointDir.Store(nil)
		emptyErr := hostfs.Empty(dir)
		limitErr := setCeiling(l.HostMemory, false)
		return errors.Join(emptyErr, limitErr)
	}
	w.checkpointDir.Store(&dir)
	ceiling := 2 * l.HostMemory
	if !l.limiterHoldsMemory() { // the limiter does not count dir
		ceiling += cmp.Or(l.Config.Limits.Disk, unlimitedDisk)
	}
	if err := setCeiling(ceiling, true); err != nil {
		undoErr := undo()
		return nil, errors.Join(err, undoErr)
	}
	return undo, nil
}

// workloadMemory returns the cgroup's anonymous and shared memory. That leaves out the page cache of the guest's
// files, which the host can write out. A checkpoint is subtracted too. It is measured before and after, since it may
// grow or be removed meanwhile.
func (w *memoryWatch) workloadMemory() int64 {
	before := w.checkpointSize()
	used := w.group.Unreclaimable()
	return used - max(before, w.checkpointSize())
}

// checkpointSize returns the bytes in the checkpoint that is being written, or zero if there is none.
func (w *memoryWatch) checkpointSize() (size int64) {
	dir := w.checkpointDir.Load()
	if dir == nil {
		return 0
	}
	_ = hostfs.Walk(context.Background(), *dir, func(_ string, stat *syscall.Stat_t) error { // undo may be emptying dir
		size += stat.Blocks * 512
		return nil
	})
	return size
}
