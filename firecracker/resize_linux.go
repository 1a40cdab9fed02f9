package firecracker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/sandbox/sandbox/provider"
)

func (v *vm) Usage() provider.Usage { return v.supervisor.Usage(v.group) }

func (v *vm) IsDoomed() bool { return v.supervisor.IsDoomed() }

// Resize leaves the hardware as it is. A balloon holds the memory that the guest may not use.
func (v *vm) Resize(ctx context.Context, limits provider.Limits) error {
	if most := v.Built; limits.Memory > most.Memory || limits.CPUs > most.CPUs {
		return fmt.Errorf("a microVM cannot outgrow the %d MiB and %v CPUs that it booted with; create it large, and shrink it: %w",
			most.Memory>>20, most.CPUs, errors.ErrUnsupported)
	}
	old := v.limits
	err := v.apply(ctx, limits)
	if err == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), v.host.BootTimeout)
	defer cancel()
	if undoErr := v.apply(ctx, old); undoErr != nil {
		return errors.Join(err, undoErr, v.Close())
	}
	return err
}

// apply keeps the workload's limit within the guest's memory, and that within the monitor's limit.
func (v *vm) apply(ctx context.Context, limits provider.Limits) error {
	shrinks := limits.Memory < v.limits.Memory
	v.limits = limits
	inGuest := func() error { return v.Limit(ctx, limits) }
	onHost := func() error { return v.group.ResizeMemory(v.hostMemory()) }
	first, last := onHost, inGuest
	if shrinks {
		first, last = inGuest, onHost
	}
	if err := first(); err != nil {
		return err
	}
	if err := newAPI(ctx, v.inJail(apiSocket)).setBalloon(ctx, v.balloonMiB()); err != nil {
		return err
	}
	return cmp.Or(last(), v.group.LimitCPU(limits.CPUs))
}

func (a api) addBalloon(ctx context.Context) error {
	const seldom = 1<<16 - 1 // only the size is wanted, which comes with the statistics and is always current
	_, err := a.PutBalloon(operations.NewPutBalloonParamsWithContext(ctx).
		WithBody(&models.Balloon{AmountMib: new(int64(0)), DeflateOnOom: new(false), StatsPollingIntervals: seldom}))
	return refused("its balloon", err)
}

// setBalloon waits until the guest has followed.
func (a api) setBalloon(ctx context.Context, mebibytes int64) error {
	_, err := a.PatchBalloon(operations.NewPatchBalloonParamsWithContext(ctx).WithBody(&models.BalloonUpdate{AmountMib: &mebibytes}))
	for ; err == nil; time.Sleep(10 * redial) {
		var stats *operations.DescribeBalloonStatsOK
		if stats, err = a.DescribeBalloonStats(operations.NewDescribeBalloonStatsParamsWithContext(ctx)); err != nil {
			break
		}
		if stats.Payload != nil && stats.Payload.ActualMib != nil && *stats.Payload.ActualMib == mebibytes {
			return nil
		}
	}
	return refused("a change to its balloon", err)
}
