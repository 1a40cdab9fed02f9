package firecracker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/handover"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

// Where a monitor finds what is given to it while it runs.
const (
	shownDir   = "shown"
	memoryName = "memory"
	stateFile  = shownDir + "/" + memoryName + "/machine"
	memoryFile = shownDir + "/" + memoryName + "/pages"
)

var errNoAnswer = errors.New("its monitor did not answer")

// A vm is a running machine. It has all the optional methods of a [provider.Instance].
type vm struct {
	*agent.Instance
	*machine
	host       *host
	supervisor *supervisor.Process
	plan       supervisor.Plan
	group      *cgroup.Group
	channel    *handover.Conn
	trimmer    *trimmer // nil in a salvage
}

// Close also waits for the trimmer, which must not touch a disk that is being salvaged.
func (v *vm) Close() error {
	err := v.Instance.Close()
	if v.trimmer != nil {
		<-v.trimmer.done
	}
	return err
}

func (v *vm) inJail(name string) string {
	return v.supervisor.HostPath(filepath.Join(v.plan.Jail.Dir, name))
}

// Mount puts a disk in one of the slots, since a machine gains no device once it runs.
func (v *vm) Mount(ctx context.Context, n int, m provider.Mount) error {
	if err := v.checkRoomFor(n); err != nil {
		return err
	}
	disk, err := v.packer.FromTree(ctx, m.Tree)
	if err != nil {
		return err
	}
	if err := v.keepMount(n, disk); err != nil {
		return err
	}
	if err := v.supervisor.Show(ctx, supervisor.Shown{Name: strconv.Itoa(n), Path: disk.Path}); err != nil {
		return err
	}
	_, err = newAPI(ctx, v.inJail(apiSocket)).PatchGuestDriveByID(operations.NewPatchGuestDriveByIDParamsWithContext(ctx).
		WithDriveID(slotID(n)).WithBody(&models.PartialDrive{DriveID: new(slotID(n)), PathOnHost: shownDir + "/" + strconv.Itoa(n)}))
	if err != nil {
		return refused("a disk", err)
	}
	if err := v.MountLayer(ctx, n, m.Guest); err != nil {
		return err
	}
	v.mounted = append(v.mounted, disk)
	return nil
}

func (v *vm) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		if err := v.WalkLayer(ctx, n, w); err != nil {
			return err
		}
	}
	return nil
}

func (v *vm) Checkpoint(ctx context.Context, dir string, save func(provider.Checkpoint) error) (err error) {
	have, err := v.host.have(v.machine)
	if err != nil {
		return err
	}
	state, err := json.Marshal(v.hardware)
	if err != nil {
		return err
	}
	resumeTrimming, err := v.trimmer.pause(ctx) // or the snapshot could hold a frozen disk
	if err != nil {
		return err
	}
	defer resumeTrimming()
	wanted, ctx := ctx, context.WithoutCancel(ctx) // the machine must be left running
	if !v.host.WithoutJailer {
		if err := os.Chown(dir, v.plan.FirstID, v.plan.FirstID); err != nil {
			return err
		}
	}
	if err := v.supervisor.Show(ctx, supervisor.Shown{Name: memoryName, Path: dir, Writable: true}); err != nil {
		return err
	}
	if v.host.cgroups.Missing[cgroup.Memory] == nil { // the file counts against the monitor that writes it
		if err := v.group.LimitMemory(v.hostMemory() + v.MemoryMiB<<20 + monitorMemory); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, hostfs.Empty(dir), v.group.LimitMemory(v.hostMemory())) }()
	}

	answering, cancel := context.WithTimeout(ctx, v.host.BootTimeout)
	defer cancel()
	var saveErr error
	err = v.channel.Pause(answering, func() (io.ReadWriteCloser, error) {
		err := v.host.whilePaused(wanted, newAPI(ctx, v.inJail(apiSocket)), v.timeToWrite(), func(err error) {
			if saveErr = err; err == nil {
				saveErr = save(provider.Checkpoint{Needs: have, State: state, Disk: v.changes, HoldsChanges: true, Shared: true})
			}
		})
		if err != nil {
			return nil, err // which ends the sandbox
		}
		answering, cancel := context.WithTimeout(ctx, v.host.BootTimeout)
		defer cancel()
		return dialAgent(answering, v.inJail(vsockSocket))
	})
	return errors.Join(saveErr, err)
}

// whilePaused takes a snapshot, and tells saved how that went. It fails only if the machine may not be
// running. A monitor can deadlock, but one that is only slow gets timeToWrite after ctx has ended.
func (h *host) whilePaused(ctx context.Context, api api, timeToWrite time.Duration, saved func(error)) error {
	setState := func(state string) error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), h.BootTimeout)
		defer cancel()
		err := api.setState(ctx, state)
		if ctx.Err() != nil && err != nil {
			return fmt.Errorf("%w within %v", errNoAnswer, h.BootTimeout)
		}
		return err
	}
	if err := setState(models.VMStatePaused); errors.Is(err, errNoAnswer) {
		return err
	} else if err != nil {
		saved(err)
		return nil
	}
	writing, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	defer context.AfterFunc(ctx, func() {
		wake.After(writing, timeToWrite)
		giveUp()
	})()
	saved(api.snapshot(writing))
	return setState(models.VMStateResumed)
}

// timeToWrite is ample for a monitor to write out the memory, within its share of a processor.
func (m *machine) timeToWrite() time.Duration {
	const slowest = 128 // MiB in a second of processor time
	return time.Duration(float64(m.MemoryMiB) / slowest / min(cmp.Or(m.limits.CPUs, 1), 1) * float64(time.Second))
}
