//go:build linux

package container

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A Guest is a running container. It has all the optional methods of a [provider.Instance].
type Guest struct {
	*agent.Instance
	Launch     *Launch
	Supervisor *supervisor.Process

	runtime Runtime
	group   *cgroup.Group
	watch   *memoryWatch
	tracing provider.Tracing
	// mounting guards the launch's mounts and LastSlot.
	mounting sync.Mutex
}

// checkpointState is what a restore must do as before.
type checkpointState struct {
	FirstID int `json:"firstId"`
	// Agent is the digest of the guest's.
	Agent   string          `json:"agent"`
	Runtime json.RawMessage `json:"runtime"`
}

// Mount implements [provider.Saver].
func (g *Guest) Mount(ctx context.Context, n int, m provider.Mount) error {
	g.mounting.Lock()
	defer g.mounting.Unlock()
	l, next := g.Launch, supervisor.Mount{Layer: n, Mount: m}
	if l.Plan.ShowAt == supervisor.Slots {
		next.Slot = g.takeSlot()
	}
	l.mounts = append(l.mounts, next)
	err := l.notePlaces()
	if err == nil {
		err = g.runtime.Mount(ctx, g, next)
	}
	if err != nil {
		l.mounts = l.mounts[:len(l.mounts)-1]
	}
	return err
}

// takeSlot needs g.mounting.
func (g *Guest) takeSlot() int {
	g.Launch.LastSlot = max(g.Launch.LastSlot+1, stub.FirstSlot)
	return g.Launch.LastSlot
}

// Slots returns the slot of each mount, and the last one that was taken.
func (g *Guest) Slots() (slots []int, last int) {
	g.mounting.Lock()
	defer g.mounting.Unlock()
	for _, m := range g.Launch.mounts {
		slots = append(slots, m.Slot)
	}
	return slots, g.Launch.LastSlot
}

// Walk implements [provider.Saver]. It fails if the disk has lost a write, since the guest reads zeros there.
func (g *Guest) Walk(ctx context.Context, dir string, skip []string, w provider.TreeWriter) error {
	if err := g.Instance.Walk(ctx, dir, skip, w); err != nil {
		return err
	}
	return g.Supervisor.Sync(ctx)
}

// DiskUsage implements [provider.Meter]. A guest that has several filesystems on one disk cannot measure that itself.
func (g *Guest) DiskUsage(ctx context.Context) (int64, error) {
	if g.Launch.Plan.Intercept != nil {
		return g.Supervisor.DiskUsage(ctx)
	}
	if g.Launch.Plan.Disk == "" {
		return g.Instance.DiskUsage(ctx)
	}
	if err := g.Err(); err != nil {
		return 0, err
	}
	return disk.Usage(g.Supervisor.HostPath(supervisor.Changes))
}

// ReadsOwnerMarks implements ownermark.Reader.
func (g *Guest) ReadsOwnerMarks() bool { return g.Launch.Plan.OwnerMarks }

// Changes implements [provider.Saver].
func (g *Guest) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	return g.runtime.Changes(ctx, g, layers)
}

// Checkpoint implements [provider.Checkpointer].
func (g *Guest) Checkpoint(ctx context.Context, dir string, save func(provider.Checkpoint) error) (err error) {
	have, err := g.Launch.have(ctx)
	if err != nil {
		return err
	}
	// A runtime that is interrupted may leave the guest stopped. Close still ends it.
	ctx = context.WithoutCancel(ctx)
	undo, err := g.makeRoomForCheckpoint(dir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, undo()) }()
	checkpoint, err := g.runtime.Checkpoint(ctx, g, dir)
	if err != nil {
		return err
	}
	agent, err := keepAgent(g.Supervisor.HostPath(supervisor.Agent), dir) // the installed one may have been replaced
	if err != nil {
		return err
	}
	checkpoint.Needs = have
	if checkpoint.State, err = json.Marshal(checkpointState{g.Launch.Plan.FirstID, agent, checkpoint.State}); err != nil {
		return err
	}
	return save(checkpoint)
}

// have describes all outside a checkpoint that its processes map or depend on.
func (l *Launch) have(ctx context.Context) (map[string]string, error) {
	have := needs.OfHost(l.Version)
	have["running as root"] = fmt.Sprint(l.Privileged)
	if l.SharesKernel {
		have["kernel"] = needs.Kernel()
	}
	var err error
	if l.image.Mutable {
		have["the image's directory"], err = hostfs.TreeState(ctx, l.image.Layers[0])
	}
	return have, err
}
