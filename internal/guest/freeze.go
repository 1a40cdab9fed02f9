//go:build linux

package guest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

// timeToStop is how long the orderly part of a freeze waits for a process.
const timeToStop = 2 * time.Second

// A gate makes the host's changes wait while the guest is frozen.
type gate struct {
	mu      sync.Mutex
	changed wake.Cond
	shut    bool
	inside  int
}

func (g *gate) pass(ctx context.Context, act func() error) error {
	g.mu.Lock()
	for g.shut {
		// What waited here is in a memory snapshot, and must not happen in each clone.
		if err := errors.Join(g.changed.Wait(ctx, &g.mu), ctx.Err()); err != nil {
			g.mu.Unlock()
			return err
		}
	}
	g.inside++
	g.mu.Unlock()
	defer g.update(func() { g.inside-- })
	return act()
}

func (g *gate) update(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
	g.changed.Broadcast()
}

func (g *gate) close(ctx context.Context) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.shut = true; g.inside > 0 && err == nil; {
		err = g.changed.Wait(ctx, &g.mu)
	}
	return err
}

// A freeze is what a thaw must know.
type freeze struct {
	// already holds the processes that the workload itself had stopped.
	already map[int]bool
	// order holds the others, parents first.
	order []int
}

// Freeze stops each parent before its children, so that no shell takes them for suspended jobs.
func (g *guest) Freeze(ctx context.Context) error {
	g.freezing.Lock()
	defer g.freezing.Unlock()
	if g.frozen != nil {
		return nil
	}
	f := &freeze{already: map[int]bool{}}
	g.frozen = f
	err := g.gate.close(ctx)
	signalled := map[int]bool{}
	for deadline := time.Now().Add(timeToStop); time.Now().Before(deadline); time.Sleep(200 * time.Microsecond) {
		running := map[int]int{}
		for _, p := range livingProcesses() {
			if !p.IsStopped {
				running[p.pid] = p.Parent
			} else if !signalled[p.pid] {
				f.already[p.pid] = true
			}
		}
		for pid, parent := range running {
			if _, waits := running[parent]; !waits && !signalled[pid] {
				_ = unix.Kill(pid, unix.SIGSTOP) // it may have exited
				signalled[pid], f.order = true, append(f.order, pid)
			}
		}
		if len(running) == 0 {
			return err
		}
	}
	_ = unix.Kill(-1, unix.SIGSTOP) // for what would not stop in order
	return err
}

func (g *guest) Thaw(thaw wire.Thaw) error {
	g.freezing.Lock()
	defer g.freezing.Unlock()
	if g.frozen == nil {
		return nil
	}
	if g.opts.OwnKernel {
		if err := errors.Join(setClock(thaw.Now), reseed(thaw.Seed)); err != nil {
			return err
		}
	}
	if err := errors.Join(hide(), g.network.restore()); err != nil {
		return err
	}
	if thaw.Restored {
		g.forker.announceRestore()
	}
	f, done := g.frozen, g.frozen.already
	for _, p := range livingProcesses() {
		f.order = append(f.order, p.pid)
	}
	first := map[int]int{}
	for i, pid := range slices.Backward(f.order) {
		first[pid] = i
	}
	for i, pid := range slices.Backward(f.order) {
		if first[pid] == i && !done[pid] {
			_ = unix.Kill(pid, unix.SIGCONT) // it may have been killed
		}
	}
	g.frozen = nil
	g.gate.update(func() { g.gate.shut = false })
	return nil
}

func setClock(now int64) error {
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, new(unix.NsecToTimespec(now))); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	return nil
}

// reseed does not wait for the kernel to notice, since clones start with one state.
func reseed(seed []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()
	order := binary.NativeEndian
	pool := append(order.AppendUint32(order.AppendUint32(nil, uint32(8*len(seed))), uint32(len(seed))), seed...)
	for _, request := range []uintptr{unix.RNDADDENTROPY, unix.RNDRESEEDCRNG} {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, random.Fd(), request, uintptr(unsafe.Pointer(&pool[0]))); errno != 0 {
			return fmt.Errorf("reseed the kernel's generator: %w", errno)
		}
	}
	return nil
}
