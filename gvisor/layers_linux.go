package gvisor

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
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
	// Slots and LastSlot are from [container.Guest.Slots].
	Slots    []int `json:"slots,omitempty"`
	LastSlot int   `json:"lastSlot,omitzero"`
}

func choosePlacement(l *container.Launch) (p placement, err error) {
	switch {
	case l.Config.Resume != nil:
		err = json.Unmarshal(l.Resumed, &p)
	case !l.Has(sizedOverlay):
		p.RootOnHost = true
	case l.Has(exactTimes) || !needsInterception(l):
		p.RootOnHost, p.MountsOnHost = l.KeepsRoot(), true
	}
	return p, err
}

// needsInterception reports whether overlays on the host would otherwise lack the guest's owners or its disk limit.
func needsInterception(l *container.Launch) bool {
	return !l.Privileged || l.Config.Limits.Disk > 0 && !l.CanMountDisk()
}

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
	l.Plan.RuntimeKeepsRoot, l.RuntimeKeepsMounts = !p.RootOnHost, !p.MountsOnHost

	overlay := "none"
	if !p.RootOnHost {
		overlay = "root:dir=" + supervisor.Scratch
	}
	if !p.RootOnHost && size > 0 {
		overlay += fmt.Sprint(",size=", size)
	}
	if l.Has("overlay2") {
		l.Runtime = append(l.Runtime, "--overlay2="+overlay)
	}
	if p.MountsOnHost {
		err = showSlots(l, p)
	} else if l.Has(exactTimes) {
		showCovered(l)
	}
	if will := &l.Plan.Will; !p.RootOnHost && l.Has(exactTimes) {
		will.Time, will.Halt, will.Dump = supervisor.LongestWill, l.Command("pause"), l.Command("tar", "rootfs-upper")
	}
	return err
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
		// Without the last, a file that is open for reading would not see what is then written to its copy.
		Options: []string{"rbind", "rslave", "rw", "overlayfs_stale_read"},
	})
	l.Plan.ShowAt, l.LastSlot = supervisor.Slots, p.LastSlot
	if l.Config.Resume == nil {
		return nil
	}
	mounts := l.Config.Resume.Mounts
	if len(mounts) != len(p.Slots) {
		return fmt.Errorf("%w: its memory knows %d mounts, and it has %d", provider.ErrIncompatible, len(p.Slots), len(mounts))
	}
	for i, m := range mounts {
		l.Plan.Mounts = append(l.Plan.Mounts, supervisor.Mount{Layer: i + 1, Mount: m, Slot: p.Slots[i]})
	}
	return nil
}

// showCovered makes mounts a part of the root's own overlay. The host shows each tree under a
// directory that the guest's /proc covers, and the agent binds it into place.
func showCovered(l *container.Launch) {
	l.Plan.ShowAt = supervisor.Rootfs + stub.Covered
	if l.Config.Resume == nil {
		return
	}
	for i, m := range l.Config.Resume.Mounts {
		l.Plan.Shown = append(l.Plan.Shown, shownLayer(i+1, m))
	}
}

func shownLayer(layer int, m provider.Mount) supervisor.Shown {
	return supervisor.Shown{Name: strconv.Itoa(layer), Path: m.Tree, Shifted: true}
}

func mount(ctx context.Context, g *container.Guest, m supervisor.Mount) error {
	if g.Launch.RuntimeKeepsMounts {
		if err := g.Supervisor.Show(ctx, shownLayer(m.Layer, m.Mount)); err != nil {
			return err
		}
		return g.MountLayer(ctx, m.Layer, m.Guest)
	}
	if err := g.Supervisor.Mount(ctx, m); err != nil {
		return err
	}
	return g.MountLayer(ctx, m.Slot, m.Guest)
}

func checkpoint(ctx context.Context, g *container.Guest, dir string) (provider.Checkpoint, error) {
	p := placement{RootOnHost: !g.Launch.Plan.RuntimeKeepsRoot, MountsOnHost: !g.Launch.RuntimeKeepsMounts}
	if p.MountsOnHost {
		p.Slots, p.LastSlot = g.Slots()
	}
	state, err := json.Marshal(p)
	if err != nil {
		return provider.Checkpoint{}, err
	}
	if err := g.Supervisor.Lend(ctx, dir); err != nil {
		return provider.Checkpoint{}, err
	}
	err = g.Supervisor.Run(ctx, g.Launch.Command("checkpoint", "--leave-running", "--image-path", supervisor.Memory), nil)
	return provider.Checkpoint{State: state, HoldsChanges: !p.MountsOnHost, HoldsRootChanges: !p.RootOnHost}, err
}

func changes(ctx context.Context, g *container.Guest, layers map[int]provider.TreeWriter) error {
	own, onHost := maps.Clone(layers), maps.Clone(layers)
	maps.DeleteFunc(own, func(layer int, _ provider.TreeWriter) bool { return !g.Launch.RuntimeKeeps(layer) })
	maps.DeleteFunc(onHost, func(layer int, _ provider.TreeWriter) bool { return g.Launch.RuntimeKeeps(layer) })
	if err := g.Supervisor.Changes(ctx, onHost); err != nil || len(own) == 0 {
		return err
	}
	read := func(r io.Reader) error { return splitLayers(r, own) }
	if err := g.Supervisor.Run(ctx, g.Launch.Command("tar", "rootfs-upper"), read); err != nil {
		return err
	}
	return g.Supervisor.Sync(ctx) // gVisor's own overlay has its contents on the same disk
}
