//go:build linux

package guest

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/wire"
)

const (
	// orderlyStopTimeout is how long Freeze tries to stop processes in order, before it stops them all at once.
	orderlyStopTimeout = 2 * time.Second
	stopPollInterval   = 200 * time.Microsecond
)

// A freezeState records what a freeze has done, for the thaw to undo.
type freezeState struct {
	// stoppedByWorkload holds the processes that were stopped before the freeze. The thaw leaves those stopped.
	stoppedByWorkload map[int]bool
	// signalled holds the processes that the freeze has sent SIGSTOP, and order lists them, parents first.
	signalled map[int]bool
	order     []int
}

func newFreezeState() *freezeState {
	return &freezeState{stoppedByWorkload: map[int]bool{}, signalled: map[int]bool{}}
}

// nextToStop takes one scan of the workload, and returns the processes to send SIGSTOP now: those that run, and whose
// parent does not. A shell that saw its child stop would take the child for a suspended job.
func (f *freezeState) nextToStop(living []livingProcess) (pids []int, allAreStopped bool) {
	parentOfRunning := map[int]int{}
	for _, p := range living {
		if !p.IsStopped {
			parentOfRunning[p.pid] = p.Parent
		} else if !f.signalled[p.pid] {
			f.stoppedByWorkload[p.pid] = true
		}
	}
	for pid, parent := range parentOfRunning {
		if _, parentRuns := parentOfRunning[parent]; !parentRuns && !f.signalled[pid] {
			f.signalled[pid] = true
			pids = append(pids, pid)
		}
	}
	f.order = append(f.order, pids...)
	return pids, len(parentOfRunning) == 0
}

// thawOrder returns the processes to send SIGCONT, children first. It includes those of living that the freeze
// could not stop in order.
func (f *freezeState) thawOrder(living []livingProcess) []int {
	pids := slices.Clone(f.order)
	for _, p := range living {
		if !f.signalled[p.pid] {
			pids = append(pids, p.pid)
		}
	}
	slices.Reverse(pids)
	return slices.DeleteFunc(pids, func(pid int) bool { return f.stoppedByWorkload[pid] })
}

// Freeze stops the workload, and makes the host's changes wait. If ctx ends before the changes in progress have
// finished, Freeze returns the error of ctx, and the guest is frozen all the same.
func (a *agent) Freeze(ctx context.Context) error {
	a.freezeMu.Lock()
	defer a.freezeMu.Unlock()
	if a.frozen != nil {
		return nil
	}
	a.frozen = newFreezeState()
	err := a.barrier.close(ctx)
	stopWorkload(a.frozen)
	return err
}

// stopWorkload stops each parent before its children, and records that in f.
func stopWorkload(f *freezeState) {
	deadline := time.Now().Add(orderlyStopTimeout)
	for time.Now().Before(deadline) {
		pids, allAreStopped := f.nextToStop(livingProcesses())
		if allAreStopped {
			return
		}
		for _, pid := range pids {
			_ = unix.Kill(pid, unix.SIGSTOP) // the process may have exited
		}
		time.Sleep(stopPollInterval)
	}
	_ = unix.Kill(-1, unix.SIGSTOP) // for the processes that would not stop in order
}

// continueWorkload undoes stopWorkload.
func continueWorkload(f *freezeState) {
	for _, pid := range f.thawOrder(livingProcesses()) {
		_ = unix.Kill(pid, unix.SIGCONT) // the process may have been killed
	}
}

// whileStopped runs work while the workload stands still. Unlike Freeze, it does not hold up the host's calls.
func (a *agent) whileStopped(work func() error) error {
	a.freezeMu.Lock()
	defer a.freezeMu.Unlock()
	if a.frozen == nil {
		stopped := newFreezeState()
		stopWorkload(stopped)
		defer continueWorkload(stopped)
	}
	return work()
}

// Thaw undoes Freeze and PrepareDump. After an error the workload is still stopped.
func (a *agent) Thaw(thaw wire.Thaw) error {
	a.freezeMu.Lock()
	defer a.freezeMu.Unlock()
	if a.frozen == nil {
		return nil
	}
	if a.opts.OwnKernel {
		if err := setClock(thaw.Now); err != nil {
			return err
		}
		if err := reseed(thaw.Seed); err != nil {
			return err
		}
	}
	if err := makeUndumpable(); err != nil {
		return err
	}
	if err := a.network.restart(); err != nil {
		return err
	}
	if thaw.Restored {
		a.forker.sendRestoreSignals()
	}
	continueWorkload(a.frozen)
	a.frozen = nil
	a.barrier.open()
	return nil
}

// setClock sets the guest's wall clock to now, in Unix nanoseconds.
func setClock(now int64) error {
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, new(unix.NsecToTimespec(now))); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	return nil
}

// reseed mixes seed into the kernel's random number generator, and has it take effect at once. All clones of one
// memory snapshot would otherwise draw the same numbers.
func reseed(seed []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()
	// info is a struct rand_pool_info: the entropy in bits, the size in bytes, and the data.
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(seed)))
	info = binary.NativeEndian.AppendUint32(info, uint32(len(seed)))
	info = append(info, seed...)
	for _, request := range []uintptr{unix.RNDADDENTROPY, unix.RNDRESEEDCRNG} {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, random.Fd(), request, uintptr(unsafe.Pointer(&info[0])))
		if errno != 0 {
			return fmt.Errorf("reseed the kernel's generator: %w", errno)
		}
	}
	return nil
}
