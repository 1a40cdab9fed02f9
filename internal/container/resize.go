//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/provider"
)

// Usage implements [provider.Meter].
func (g *Guest) Usage() provider.Usage { return g.Supervisor.Usage(g.group) }

// Resize implements [provider.Resizer].
func (g *Guest) Resize(ctx context.Context, limits provider.Limits) error {
	old := g.Launch.Config.Limits
	err := g.resizeMemory(limits.Memory)
	if err != nil {
		return err
	}
	if err = cmp.Or(g.group.LimitCPU(limits.CPUs), g.Limit(ctx, limits)); err == nil {
		g.Launch.Config.Limits = limits
		return nil
	}
	if undoErr := errors.Join(g.resizeMemory(old.Memory), g.group.LimitCPU(old.CPUs)); undoErr != nil {
		return errors.Join(err, undoErr, g.Close())
	}
	return err
}

// resizeMemory moves each of the host's thresholds by as much as the limit.
func (g *Guest) resizeMemory(limit int64) error {
	l := g.Launch
	more := limit - l.Config.Limits.Memory
	if more == 0 {
		return nil
	}
	if excess := g.group.Unreclaimable() - cmp.Or(l.ShedAbove, l.HostMemory) - more; more < 0 && excess > 0 {
		return fmt.Errorf("%w: the workload holds %d MiB more than that", provider.ErrLimit, excess>>20+1)
	}
	if err := g.group.LimitMemory(l.HostMemory + more); err != nil {
		return err
	}
	if l.HostMemory, l.Config.Limits.Memory = l.HostMemory+more, limit; l.ShedAbove > 0 {
		l.ShedAbove += more
		g.watch.move(l.ShedAbove)
	}
	return nil
}
