package firecracker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/sandbox/sandbox/internal/agent"
	"github.com/sandbox/sandbox/internal/cgroup"
	"github.com/sandbox/sandbox/internal/handover"
	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/needs"
	"github.com/sandbox/sandbox/internal/supervisor"
	"github.com/sandbox/sandbox/internal/wire"
	"github.com/sandbox/sandbox/provider"
)

// Where a monitor finds what is given to it while it runs.
const (
	shownDir   = "shown"
	memoryName = "memory"
	stateFile  = shownDir + "/" + memoryName + "/machine"
	memoryFile = shownDir + "/" + memoryName + "/pages"
)

// A vm is a running machine. It has all the optional methods of a [provider.Instance].
type vm struct {
	*agent.Instance
	*machine
	host       *host
	supervisor *supervisor.Process
	plan       supervisor.Plan
	group      *cgroup.Group
	channel    *handover.Conn
}

func (v *vm) inJail(name string) string {
	return v.supervisor.HostPath(filepath.Join(v.plan.Jail.Dir, name))
}

// Mount puts a disk in one of the slots, since a machine gains no device once it runs.
func (v *vm) Mount(ctx context.Context, n int, m provider.Mount) error {
	if n > v.slots() {
		return fmt.Errorf("%w: this microVM has room for %d mounts", provider.ErrLimit, v.slots())
	}
	disk, err := v.packer.FromTree(ctx, m.Tree)
	if err != nil {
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

// have names the disks too: the guest has parts of them in memory, and one that is
// made again is laid out differently.
func (h *host) have(m *machine) (map[string]string, error) {
	have := needs.OfHost(h.versionText)
	release := append(strings.Split(needs.Kernel(), "."), "")
	have["kernel"], have["the agent's protocol"] = release[0]+"."+release[1], strconv.Itoa(wire.Version)
	for i, disk := range slices.Concat(m.layers, m.mounted) {
		id, err := disk.Identity()
		if have[fmt.Sprint("cached disk ", i)] = id; err != nil {
			return nil, err
		}
	}
	return have, nil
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
	ctx = context.WithoutCancel(ctx) // the machine must be left running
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
		api := newAPI(ctx, v.inJail(apiSocket))
		if saveErr = api.setState(ctx, models.VMStatePaused); saveErr == nil {
			if saveErr = api.snapshot(ctx); saveErr == nil {
				saveErr = save(provider.Checkpoint{Needs: have, State: state, Disk: v.changes, HoldsChanges: true, Shared: true})
			}
			if err := api.setState(ctx, models.VMStateResumed); err != nil {
				return nil, err
			}
		}
		answering, cancel := context.WithTimeout(ctx, v.host.BootTimeout)
		defer cancel()
		return dialAgent(answering, v.inJail(vsockSocket))
	})
	return errors.Join(saveErr, err)
}
