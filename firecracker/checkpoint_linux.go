package firecracker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

var errNoAnswer = errors.New("the monitor did not answer")

// Checkpoint pauses the machine, writes its memory into dir, and calls save while the machine is still paused. The
// machine then runs on, even if ctx has ended or save has failed.
func (v *vm) Checkpoint(ctx context.Context, dir string, save func(provider.Checkpoint) error) (err error) {
	if err := v.AwaitMemory(ctx); err != nil { // the monitor would otherwise fault in each page, zeros included
		return err
	}
	needs, err := v.host.currentNeeds(v.machine)
	if err != nil {
		return err
	}
	state, err := json.Marshal(v.hardware)
	if err != nil {
		return err
	}
	resumeTrimming, err := v.trimmer.pause(ctx) // the snapshot could otherwise hold a frozen disk
	if err != nil {
		return err
	}
	defer resumeTrimming()

	uncancelled := context.WithoutCancel(ctx) // for the steps that must finish if the machine is to run on
	if !v.host.WithoutJailer {
		if err := os.Chown(dir, v.plan.FirstID, v.plan.FirstID); err != nil {
			return err
		}
	}
	if err := v.supervisor.Show(uncancelled, supervisor.Shown{Name: memoryName, Path: dir, Writable: true}); err != nil {
		return err
	}
	// The memory file counts against the limit of the monitor that writes it, until the file is deleted.
	if v.group.Has(cgroup.Memory) {
		if err := v.group.LimitMemory(v.hostMemory() + v.totalMiB()<<20 + monitorMemory); err != nil {
			return err
		}
		defer func() {
			emptyErr := hostfs.Empty(dir)
			limitErr := v.group.LimitMemory(v.hostMemory())
			err = errors.Join(err, emptyErr, limitErr)
		}()
	}

	var saveErr error
	onSnapshot := func(snapshotErr error) {
		if snapshotErr != nil {
			saveErr = snapshotErr
			return
		}
		saveErr = save(provider.Checkpoint{Needs: needs, State: state, Disk: v.changes, HoldsChanges: true, Shared: true})
	}
	// A snapshot resets the vsock connection, so the stream to the agent is drained first, and dialled again after.
	drainCtx, cancel := context.WithTimeout(uncancelled, v.host.BootTimeout)
	defer cancel()
	pauseErr := v.channel.Pause(drainCtx, func() (io.ReadWriteCloser, error) {
		api := newAPI(uncancelled, v.inJail(apiSocket))
		if err := v.host.whilePaused(ctx, api, v.snapshotTimeout(), onSnapshot); err != nil {
			return nil, err // this ends the sandbox
		}
		dialCtx, cancel := context.WithTimeout(uncancelled, v.host.BootTimeout)
		defer cancel()
		return dialAgent(dialCtx, v.inJail(vsockSocket))
	})
	return errors.Join(saveErr, pauseErr)
}

// whilePaused pauses the machine, takes a snapshot, passes the outcome to onSnapshot, and resumes the machine. It
// returns an error only if the machine may not be running. A monitor can deadlock, so after ctx has ended the monitor
// has only gracePeriod to finish the snapshot.
func (h *host) whilePaused(ctx context.Context, api api, gracePeriod time.Duration, onSnapshot func(error)) error {
	setState := func(state string) error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), h.BootTimeout)
		defer cancel()
		err := api.setState(ctx, state)
		if ctx.Err() != nil && err != nil {
			return fmt.Errorf("%w within %v", errNoAnswer, h.BootTimeout)
		}
		return err
	}
	err := setState(models.VMStatePaused)
	if errors.Is(err, errNoAnswer) {
		return err
	}
	if err != nil { // the monitor refused, so the machine still runs
		onSnapshot(err)
		return nil
	}
	snapshotCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	stop := context.AfterFunc(ctx, func() {
		wake.Sleep(snapshotCtx, gracePeriod)
		cancel()
	})
	defer stop()
	onSnapshot(api.snapshot(snapshotCtx))
	return setState(models.VMStateResumed)
}

// snapshotTimeout returns ample time for a monitor to write out the memory, within its share of a processor.
func (m *machine) snapshotTimeout() time.Duration {
	const slowestRate = 128 // MiB in a second of processor time
	share := min(cmp.Or(m.limits.CPUs, 1), 1)
	return time.Duration(float64(m.totalMiB()) / slowestRate / share * float64(time.Second))
}
