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
	"github.com/sandbox/sandbox/internal/sys/shed"
	"github.com/sandbox/sandbox/provider"
)

const (
	timeToObeyRequest = 5 * time.Second
	unlimitedDisk     = 1 << 50
)

// A memoryWatch knows what was killed for lack of memory: by the host's kernel, by the supervisor's limiter, or by
// the agent on request. Where there is a cgroup and the guest's kernel kills nothing, it makes those requests.
type memoryWatch struct {
	*shed.Watch
	group      *cgroup.Group
	supervisor *supervisor.Process
	// limiter is nil if the cgroup holds every limit.
	limiter *limiter.Client
	// sharesKernel says that the host's kernel can kill one of the guest's processes and leave the rest.
	sharesKernel bool

	// survived is how many of the kernel's kills the sandbox is known to have outlived.
	survived atomic.Int64
	// isShedding is set from a request to kill a process until the agent answers or the request is given up.
	isShedding atomic.Bool
	hasGivenUp atomic.Bool
	// image is the directory of a checkpoint, while that counts as the guest's memory.
	image atomic.Pointer[string]
}

func newMemoryWatch(l *Launch, group *cgroup.Group, process *supervisor.Process) *memoryWatch {
	return &memoryWatch{
		Watch: shed.Above(l.ShedAbove), group: group, supervisor: process, limiter: process.Limiter,
		sharesKernel: l.SharesKernel,
	}
}

// start returns once the limits are enforced. No command may start before that.
func (w *memoryWatch) start(guest *Guest) error {
	kill := func() { w.askAgentToKill(guest) }
	if guest.Launch.ShedAbove > 0 && !guest.Launch.limiterHoldsMemory() {
		w.GiveUp = func() {
			w.hasGivenUp.Store(true)
			w.supervisor.Stream.Close() // which ends the instance
		}
		go w.Run(guest.Done(), w.workloadMemory, kill)
	}
	if w.limiter == nil {
		return nil
	}
	go w.limiter.ServeShedding(kill)
	if err := w.limiter.Ready(); err != nil {
		// If the supervisor has ended, the instance has its last words.
		w.supervisor.Stream.Close()
		<-guest.Done()
		return errors.Join(guest.Err(), err)
	}
	return nil
}

func (w *memoryWatch) askAgentToKill(guest *Guest) {
	ctx, cancel := context.WithTimeout(context.Background(), timeToObeyRequest)
	defer cancel()
	w.isShedding.Store(true)
	_ = guest.Shed(ctx) // if it does not help, the sandbox ends
	w.isShedding.Store(false)
}

// kills counts the kills so far.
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
	if w.hasGivenUp.Load() || w.isShedding.Load() || int64(w.group.OOMKills()) > w.survived.Load() {
		return provider.ErrOutOfMemory
	}
	return nil
}

// makeRoomForCheckpoint lets a guest's own kernel write its memory and files into dir, which counts as the
// sandbox's memory. The workload is still held to its limit. undo empties dir.
func (g *Guest) makeRoomForCheckpoint(dir string) (undo func() error, _ error) {
	l, w := g.Launch, g.watch
	if l.ShedAbove == 0 {
		return func() error { return nil }, nil
	}
	setCeiling := func(bytes int64, isExcused bool) error {
		if l.limiterHoldsMemory() {
			return w.limiter.SetMemory(limiter.Memory{Threshold: l.ShedAbove, Ceiling: bytes, IsExcused: isExcused})
		}
		w.Excuse(isExcused)
		return w.group.LimitMemory(bytes)
	}
	undo = func() error {
		defer w.image.Store(nil)
		return errors.Join(hostfs.Empty(dir), setCeiling(l.HostMemory, false))
	}
	w.image.Store(&dir)
	ceiling := 2 * l.HostMemory
	if !l.limiterHoldsMemory() { // the limiter does not count dir
		ceiling += cmp.Or(l.Config.Limits.Disk, unlimitedDisk)
	}
	if err := setCeiling(ceiling, true); err != nil {
		return nil, errors.Join(err, undo())
	}
	return undo, nil
}

// workloadMemory is the cgroup's anonymous and shared memory. The page cache of the guest's files is not in it,
// since the host can write that out. It leaves out a checkpoint, which is measured before and after, since it
// grows and goes.
func (w *memoryWatch) workloadMemory() int64 {
	before := w.imageSize()
	used := w.group.Unreclaimable()
	return used - max(before, w.imageSize())
}

func (w *memoryWatch) imageSize() (size int64) {
	dir := w.image.Load()
	if dir == nil {
		return 0
	}
	_ = hostfs.Walk(context.Background(), *dir, func(_ string, stat *syscall.Stat_t) error { // it may be going
		size += stat.Blocks * 512
		return nil
	})
	return size
}
