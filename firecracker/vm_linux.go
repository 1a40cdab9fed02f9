package firecracker

import (
	"context"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/pager"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/handover"
	"github.com/sandbox/sandbox/provider"
)

// These are the paths, in a jail, of the files that the supervisor shows to a monitor after it has started.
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
	trimmer    *trimmer     // nil in a salvage
	pager      *pager.Pager // nil unless this process resumed the machine from a [provider.MemoryImage]
}

// Close stops the machine. It also waits for the trimmer, which must not touch a disk that is being salvaged.
func (v *vm) Close() error {
	if !v.supervisor.IsLetGo() {
		v.DismissSuccessors() // so that the guest writes out its files at once
	}
	err := v.Instance.Close()
	if v.trimmer != nil {
		<-v.trimmer.done
	}
	return err
}

// inJail returns the path by which the host process reaches a file in the monitor's jail.
func (v *vm) inJail(name string) string {
	return v.supervisor.HostPath(filepath.Join(v.plan.Jail.Dir, name))
}

// Mount puts the disk of a tree in the slot of mount n, and has the agent mount it.
func (v *vm) Mount(ctx context.Context, n int, m provider.Mount) error {
	if err := v.checkRoomFor(n); err != nil {
		return err
	}
	disk, err := v.packer.FromTree(ctx, m.Tree)
	if err != nil {
		return err
	}
	mounted := append(slices.Clip(v.mounted), disk)
	if err := v.shareSlot(ctx, mounted); err != nil {
		return err
	}
	if err := v.keepMount(n, disk); err != nil {
		return err
	}
	slot := min(n, v.slots())
	shown := supervisor.Shown{Name: strconv.Itoa(slot), Path: v.slotFiles(mounted)[slot-1]}
	if err := v.supervisor.Show(ctx, shown); err != nil {
		return err
	}
	filledSlot := &models.PartialDrive{DriveID: new(slotID(slot)), PathOnHost: shownDir + "/" + shown.Name}
	if err := newAPI(ctx, v.inJail(apiSocket)).patchDrive(ctx, filledSlot); err != nil {
		return wrapRefusal("a disk", err)
	}
	if err := v.MountLayer(ctx, n, m.Guest); err != nil {
		return err
	}
	v.mounted = mounted
	return nil
}

// Changes writes the changes in each of the given layers, which the agent reads from the guest's overlays.
func (v *vm) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		if err := v.WalkLayer(ctx, n, w); err != nil {
			return err
		}
	}
	return nil
}
