//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/provider"
)

// Usage implements [provider.Meter].
func (g *Guest) Usage() provider.Usage {
	if !g.Launch.limiterHoldsMemory() {
		return g.Supervisor.Usage(g.group)
	}
	usage, _ := g.watch.limiter.Usage() // a sandbox that has gone uses nothing
	return provider.Usage{CPU: g.Supervisor.CPUTime(g.group), Memory: usage.Total}
}

// IsDoomed implements [provider.Watchdog].
func (g *Guest) IsDoomed() bool { return g.Supervisor.IsDoomed() }

// Resize implements [provider.Resizer]. Memory comes last, since a raise may not be undone.
func (g *Guest) Resize(ctx context.Context, limits provider.Limits) error {
	old := g.Launch.Config.Limits
	err := g.resizeCPUs(ctx, limits)
	if err == nil {
		err = g.resizeMemory(limits.Memory)
	}
	if err == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), bootTimeout)
	defer cancel()
	if undoErr := g.resizeCPUs(ctx, old); undoErr != nil {
		return errors.Join(err, undoErr, g.Close())
	}
	return err
}

func (g *Guest) resizeCPUs(ctx context.Context, limits provider.Limits) error {
	if g.Launch.Config.Limits.CPUs == limits.CPUs {
		return nil
	}
	g.Launch.Config.Limits.CPUs = limits.CPUs
	if err := g.group.LimitCPU(limits.CPUs); err != nil {
		return err
	}
	return g.Limit(ctx, limits)
}

// resizeMemory moves each of the host's thresholds by as much as the limit.
func (g *Guest) resizeMemory(limit int64) error {
	l := g.Launch
	more := limit - l.Config.Limits.Memory
	if more == 0 {
		return nil
	}
	held, err := g.heldMemory()
	if err != nil {
		return err
	}
	if excess := held - cmp.Or(l.ShedAbove, l.HostMemory) - more; more < 0 && excess > 0 {
		return fmt.Errorf("%w: the workload holds %d MiB more than that", provider.ErrLimit, excess>>20+1)
	}
	if l.limiterHoldsMemory() {
		err = g.watch.limiter.SetMemory(l.limiterMemory(more))
	} else {
		err = g.group.ResizeMemory(l.HostMemory + more)
	}
	if errors.Is(err, cgroup.ErrTooSmall) {
		return fmt.Errorf("%w: %w", provider.ErrLimit, err)
	}
	if err != nil {
		return err
	}
	l.HostMemory += more
	l.Config.Limits.Memory = limit
	if l.ShedAbove > 0 {
		l.ShedAbove += more
		g.watch.Move(l.ShedAbove)
	}
	return nil
}

// heldMemory returns what counts against the memory limit.
func (g *Guest) heldMemory() (int64, error) {
	if !g.Launch.limiterHoldsMemory() {
		return g.group.Unreclaimable(), nil
	}
	usage, err := g.watch.limiter.Usage()
	return usage.Workload, err
}
