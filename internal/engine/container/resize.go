//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/provider"
)

// Usage implements [provider.Meter].
func (s *Sandbox) Usage() provider.Usage {
	if !s.Launch.limiterHoldsMemory() {
		return s.Supervisor.Usage(s.group)
	}
	usage, _ := s.watch.limiter.Usage() // a sandbox that has gone uses nothing
	return provider.Usage{CPU: s.Supervisor.CPUTime(s.group), Memory: usage.Total}
}

// IsDoomed implements [provider.Watchdog].
func (s *Sandbox) IsDoomed() bool { return s.Supervisor.IsDoomed() }

// Resize implements [provider.Resizer]. If it fails, it puts the old limits back.
func (s *Sandbox) Resize(ctx context.Context, limits provider.Limits) error {
	old := s.Launch.Config.Limits
	err := s.applyLimits(ctx, limits)
	if err == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), bootTimeout)
	defer cancel()
	if undoErr := s.applyReversible(ctx, old); undoErr != nil {
		closeErr := s.Close() // the sandbox must not go on with limits that nobody knows
		return errors.Join(err, undoErr, closeErr)
	}
	return err
}

// applyLimits changes the memory limit last, since a raise cannot always be undone.
func (s *Sandbox) applyLimits(ctx context.Context, limits provider.Limits) error {
	if err := s.applyReversible(ctx, limits); err != nil {
		return err
	}
	return s.resizeMemory(limits.Memory)
}

// applyReversible changes the CPU limit of the cgroup, and what the guest is shown of all its limits.
func (s *Sandbox) applyReversible(ctx context.Context, limits provider.Limits) error {
	if s.Launch.Config.Limits.CPUs != limits.CPUs {
		s.Launch.Config.Limits.CPUs = limits.CPUs
		if err := s.group.LimitCPU(limits.CPUs); err != nil {
			return err
		}
	}
	if err := s.Limit(ctx, limits); err != nil || s.Launch.LimitsView != agent.MountedByEngine {
		return err
	}
	return s.Supervisor.ResizeSharedMemory(ctx, limits.Memory)
}

// resizeMemory changes the memory limit, and moves each of the host's thresholds by the same amount.
func (s *Sandbox) resizeMemory(limit int64) error {
	l := s.Launch
	increase := limit - l.Config.Limits.Memory
	if increase == 0 {
		return nil
	}
	held, err := s.heldMemory()
	if err != nil {
		return err
	}
	excess := held - cmp.Or(l.KillThreshold, l.HostMemory) - increase
	if increase < 0 && excess > 0 {
		return fmt.Errorf("%w: the workload holds %d MiB more than that", provider.ErrLimit, excess>>20+1)
	}
	if l.limiterHoldsMemory() {
		err = s.watch.limiter.SetMemory(l.limiterMemory(increase))
	} else {
		err = s.group.ResizeMemory(l.HostMemory + increase)
	}
	if errors.Is(err, cgroup.ErrTooSmall) {
		return fmt.Errorf("%w: %w", provider.ErrLimit, err)
	}
	if err != nil {
		return err
	}
	l.HostMemory += increase
	l.Config.Limits.Memory = limit
	if l.KillThreshold > 0 {
		l.KillThreshold += increase
		s.watch.SetThreshold(l.KillThreshold)
	}
	return nil
}

// heldMemory returns what counts against the memory limit.
func (s *Sandbox) heldMemory() (int64, error) {
	if !s.Launch.limiterHoldsMemory() {
		return s.group.Unreclaimable(), nil
	}
	usage, err := s.watch.limiter.Usage()
	return usage.Workload, err
}
