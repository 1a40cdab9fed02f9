package firecracker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/sandbox/sandbox/provider"
)

// pollInterval is how often the monitor is asked whether the guest has taken a new size.
const pollInterval = 20 * time.Millisecond

// Usage measures the machine from outside.
func (v *vm) Usage() provider.Usage { return v.supervisor.Usage(v.group) }

// IsDoomed implements [provider.Watchdog].
func (v *vm) IsDoomed() bool { return v.supervisor.IsDoomed() }

// Resize implements [provider.Resizer]. The guest plugs the memory that it lacks, and its balloon holds the memory that
// it may not use. After a failure Resize puts the old limits back, or closes the machine if that fails too.
func (v *vm) Resize(ctx context.Context, limits provider.Limits) (err error) {
	if limits.CPUs > v.Built.CPUs {
		return fmt.Errorf("%w: a microVM cannot outgrow the %v CPUs that it booted with; create it large, and shrink it",
			errors.ErrUnsupported, v.Built.CPUs)
	}
	old := size{v.limits, v.Built.Memory, v.PluggedMiB}
	next := size{limits, max(old.built, limits.Memory), old.pluggedMiB}
	if next.built > old.built {
		if next.pluggedMiB, err = v.pluggedMiBFor(next.built); err != nil {
			return err
		}
	}
	if err = v.applySize(ctx, next); err == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), v.host.BootTimeout)
	defer cancel()
	if undoErr := v.applySize(ctx, old); undoErr != nil {
		return errors.Join(err, undoErr, v.Close())
	}
	return err
}

// A size is all that a resize changes.
type size struct {
	limits provider.Limits
	// built is the memory limit that the guest has room for with an empty balloon.
	built      int64
	pluggedMiB int64
}

// applySize sets the workload's limit, the guest's memory and the monitor's limit. It orders the steps so that at each
// moment the workload's limit fits in the guest's memory, and the guest's memory fits in the monitor's limit.
func (v *vm) applySize(ctx context.Context, to size) error {
	limits := to.limits
	shrinks, plugs := limits.Memory < v.limits.Memory, to.pluggedMiB != v.PluggedMiB
	v.limits, v.Built.Memory, v.PluggedMiB = limits, to.built, to.pluggedMiB
	v.OpenedMiB = max(v.OpenedMiB, roundUp(v.PluggedMiB, sectionMiB))
	limitWorkload := func() error { return v.Limit(ctx, limits) }
	limitMonitor := func() error { return v.group.ResizeMemory(v.hostMemory()) }
	first, last := limitMonitor, limitWorkload
	if shrinks {
		first, last = limitWorkload, limitMonitor
	}
	if err := first(); err != nil {
		return err
	}
	api := newAPI(ctx, v.inJail(apiSocket))
	if plugs {
		if err := api.plug(ctx, v.PluggedMiB, v.host.BootTimeout); err != nil {
			return err
		}
	}
	if err := api.setBalloon(ctx, v.balloonMiB()); err != nil {
		return err
	}
	if err := last(); err != nil {
		return err
	}
	return v.group.LimitCPU(limits.CPUs)
}

// addBalloon gives a machine that has not booted yet an empty balloon.
func (a api) addBalloon(ctx context.Context) error {
	// Statistics must be on, since the balloon's size comes with them. The size is always current, so the guest is
	// polled as seldom as the API allows.
	const longestPollInterval = 1<<16 - 1
	balloon := &models.Balloon{
		AmountMib: new(int64(0)), DeflateOnOom: new(false), StatsPollingIntervals: longestPollInterval,
	}
	_, err := a.PutBalloon(operations.NewPutBalloonParamsWithContext(ctx).WithBody(balloon))
	return wrapRefusal("the balloon", err)
}

// setBalloon sets the size of the balloon, and waits until the guest has made the balloon that size.
func (a api) setBalloon(ctx context.Context, mebibytes int64) error {
	update := &models.BalloonUpdate{AmountMib: &mebibytes}
	if _, err := a.PatchBalloon(operations.NewPatchBalloonParamsWithContext(ctx).WithBody(update)); err != nil {
		return wrapRefusal("a change to the balloon", err)
	}
	for {
		stats, err := a.DescribeBalloonStats(operations.NewDescribeBalloonStatsParamsWithContext(ctx))
		if err != nil {
			return wrapRefusal("a change to the balloon", err)
		}
		if stats.Payload != nil && stats.Payload.ActualMib != nil && *stats.Payload.ActualMib == mebibytes {
			return nil
		}
		time.Sleep(pollInterval)
	}
}
