//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/provider"
)

// A Sandbox is a running container. It is a [provider.Instance] with all the optional methods.
type Sandbox struct {
	*agent.Instance
	Launch     *Launch
	Supervisor *supervisor.Process

	runtime Runtime
	group   *cgroup.Group
	watch   *memoryWatch
	loader  *loader
	tracer  Tracer
	tracing provider.Tracing
	// mountMu guards the launch's mounts and LastSlot.
	mountMu sync.Mutex
}

// stop is the sandbox's [agent.Options.Stop].
func (s *Sandbox) stop() error {
	log := s.Supervisor.Stop()
	if tracer, ok := s.tracer.(StreamTracer); ok && s.Supervisor.IsLetGo() {
		tracer.LetGo()
	} else {
		s.tracer.End()
	}
	if err := cmp.Or(s.loader.stop(), s.watch.cause()); err != nil {
		return err
	}
	if log != "" {
		return errors.New(log)
	}
	return nil
}

// Mount implements [provider.Saver].
func (s *Sandbox) Mount(ctx context.Context, n int, m provider.Mount) error {
	s.mountMu.Lock()
	defer s.mountMu.Unlock()
	l := s.Launch
	next := supervisor.Mount{Layer: n, Mount: m}
	if l.Plan.ShowAt == supervisor.Slots {
		next.Slot = s.takeSlotLocked()
	}
	l.mounts = append(l.mounts, next)
	if err := s.recordAndMountLocked(ctx, next); err != nil {
		l.mounts = l.mounts[:len(l.mounts)-1]
		return err
	}
	return nil
}

// recordAndMountLocked records a mount for a salvage, before the guest can write to it, and then makes it.
func (s *Sandbox) recordAndMountLocked(ctx context.Context, m supervisor.Mount) error {
	if err := s.Launch.recordChanges(); err != nil {
		return err
	}
	return s.runtime.Mount(ctx, s, m)
}

// takeSlotLocked returns a slot that the guest has never been given. The caller holds mountMu.
func (s *Sandbox) takeSlotLocked() int {
	s.Launch.LastSlot = max(s.Launch.LastSlot+1, stub.FirstSlot)
	return s.Launch.LastSlot
}

// Slots returns the slot of each mount, and the last one that was taken.
func (s *Sandbox) Slots() (slots []int, last int) {
	s.mountMu.Lock()
	defer s.mountMu.Unlock()
	for _, m := range s.Launch.mounts {
		slots = append(slots, m.Slot)
	}
	return slots, s.Launch.LastSlot
}

// Walk implements [provider.Saver]. It fails if the disk has lost a write, since the guest reads zeros there.
func (s *Sandbox) Walk(ctx context.Context, dir string, skip []string, w provider.TreeWriter) error {
	if err := s.Instance.Walk(ctx, dir, skip, w); err != nil {
		return err
	}
	return s.Supervisor.Sync(ctx)
}

// DiskUsage implements [provider.Meter]. A guest that has several filesystems on one disk cannot measure that itself.
func (s *Sandbox) DiskUsage(ctx context.Context) (int64, error) {
	if s.Launch.Plan.Intercept != nil {
		return s.Supervisor.DiskUsage(ctx)
	}
	if s.Launch.Plan.Disk == "" {
		return s.Instance.DiskUsage(ctx)
	}
	if err := s.Err(); err != nil {
		return 0, err
	}
	return disk.Usage(s.Supervisor.HostPath(supervisor.Changes))
}

// ReadsOwnerMarks implements tree.OwnerMarkReader.
func (s *Sandbox) ReadsOwnerMarks() bool { return s.Launch.Plan.OwnerMarks }

// Changes implements [provider.Saver].
func (s *Sandbox) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	return s.runtime.Changes(ctx, s, layers)
}
