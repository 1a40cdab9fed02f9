package gvisor

import (
	"encoding/json"
	"fmt"
	"strconv"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/provider"
)

// A layer's changes are in one of two places. An overlay on the host outlasts gVisor, and holds all
// that is to be kept. gVisor's own overlay is faster, ends with it, and is a part of its checkpoints.

// A placement says which layers are on the host. It is also the State of a checkpoint.
type placement struct {
	RootOnHost   bool `json:"rootOnHost,omitzero"`
	MountsOnHost bool `json:"mountsOnHost,omitzero"`
	// Slots and LastSlot are from [container.Sandbox.Slots].
	Slots    []int `json:"slots,omitempty"`
	LastSlot int   `json:"lastSlot,omitzero"`
}

// choosePlacement returns the placement for a launch. A resumed guest keeps the placement of its checkpoint.
func choosePlacement(l *container.Launch) (p placement, err error) {
	if l.Config.Resume != nil {
		err = json.Unmarshal(l.Resumed, &p)
		return p, err
	}
	// Any root may be saved later, which for gVisor's own overlay needs an exact archive.
	return placement{RootOnHost: l.KeepsRoot() || !l.Has(exactTimes), MountsOnHost: true}, nil
}

// needsInterception reports whether overlays on the host would otherwise lack the guest's owners or its disk limit.
func needsInterception(l *container.Launch) bool {
	return !l.Privileged || l.Config.Limits.Disk > 0 && !l.CanMountDisk()
}

// placeLayers chooses a placement, and sets the plan, the spec and runsc's options to match it.
func placeLayers(l *container.Launch) error {
	p, err := choosePlacement(l)
	if err != nil {
		return err
	}
	size := l.Config.Limits.Disk
	if p.MountsOnHost && needsInterception(l) {
		err = l.InterceptChanges()
	} else {
		err = l.PlaceChanges(size > 0 && (p.RootOnHost || p.MountsOnHost))
	}
	if err != nil {
		return err
	}
	// A restored guest has its mounts already, and would see the marker again.
	l.Plan.MarkTmp = !p.RootOnHost || l.Config.Resume == nil
	l.Plan.RuntimeKeepsRoot = !p.RootOnHost
	l.RuntimeKeepsMounts = !p.MountsOnHost

	overlay := "none"
	if !p.RootOnHost {
		overlay = "root:dir=" + supervisor.Scratch
	}
	if !p.RootOnHost && size > 0 {
		overlay += fmt.Sprint(",size=", size)
	}
	l.Runtime = append(l.Runtime, "--overlay2="+overlay)
	if p.MountsOnHost {
		if err := showSlots(l, p); err != nil {
			return err
		}
	} else {
		showCovered(l)
	}
	if !p.RootOnHost {
		planExitArchive(l)
	}
	return nil
}

// planExitArchive has the supervisor archive gVisor's own overlay on exit, since that overlay ends with gVisor. It
// must run after the last option has been added to l.Runtime.
func planExitArchive(l *container.Launch) {
	save := &l.Plan.ExitSave
	save.Time = supervisor.MaxExitSaveTime
	save.Halt = l.Command("pause")
	save.Dump = l.Command("tar", "rootfs-upper")
}

// showSlots gives the guest a directory in which the supervisor's later overlays appear.
func showSlots(l *container.Launch, p placement) error {
	// Nothing but the guest changes a layer, so gVisor may cache it. The host may change a bind.
	l.Runtime = append(l.Runtime, "--file-access-mounts=exclusive")
	l.Spec.Annotations = map[string]string{}
	for i := range l.Config.Binds {
		hint := fmt.Sprint("dev.gvisor.spec.mount.bind", i, ".")
		l.Spec.Annotations[hint+"source"] = supervisor.BindSource(i)
		l.Spec.Annotations[hint+"type"] = "bind"
		l.Spec.Annotations[hint+"share"] = "shared"
	}
	l.Spec.Mounts = append(l.Spec.Mounts, specs.Mount{
		Type: "bind", Source: supervisor.Slots, Destination: stub.Slots,
		// Without overlayfs_stale_read, a file that is open for reading would not see what is then written to its copy.
		Options: []string{"rbind", "rslave", "rw", "overlayfs_stale_read"},
	})
	l.Plan.ShowAt = supervisor.Slots
	l.LastSlot = p.LastSlot
	if l.Config.Resume == nil {
		return nil
	}
	mounts := l.Config.Resume.Mounts
	if len(mounts) != len(p.Slots) {
		return fmt.Errorf("%w: the snapshot's memory knows %d mounts, and the snapshot has %d",
			provider.ErrIncompatible, len(p.Slots), len(mounts))
	}
	for i, m := range mounts {
		l.Plan.Mounts = append(l.Plan.Mounts, supervisor.Mount{Layer: i + 1, Mount: m, Slot: p.Slots[i]})
	}
	return nil
}

// showCovered makes mounts a part of the root's own overlay. The host shows each tree under a
// directory that the guest's /proc covers, and the agent binds it into place.
func showCovered(l *container.Launch) {
	l.Plan.ShowAt = supervisor.Rootfs + stub.HiddenDir
	if l.Config.Resume == nil {
		return
	}
	for i, m := range l.Config.Resume.Mounts {
		l.Plan.Shown = append(l.Plan.Shown, shownLayer(i+1, m))
	}
}

// shownLayer returns the bind that shows the tree of a mount to gVisor, under the layer's number.
func shownLayer(layer int, m provider.Mount) supervisor.Shown {
	return supervisor.Shown{Name: strconv.Itoa(layer), Path: m.Tree, Shifted: true}
}
