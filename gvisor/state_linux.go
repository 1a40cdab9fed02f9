package gvisor

import (
	"context"
	"encoding/json"
	"io"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// mount is [container.Runtime.Mount]. The supervisor makes the layer visible, and the agent binds it into place.
func mount(ctx context.Context, s *container.Sandbox, m supervisor.Mount) error {
	if s.Launch.RuntimeKeepsMounts {
		if err := s.Supervisor.Show(ctx, shownLayer(m.Layer, m.Mount)); err != nil {
			return err
		}
		return s.MountLayer(ctx, m.Layer, m.Guest)
	}
	if err := s.Supervisor.Mount(ctx, m); err != nil {
		return err
	}
	return s.MountLayer(ctx, m.Slot, m.Guest)
}

// checkpoint is [container.Runtime.Checkpoint]. The guest goes on running afterwards.
func checkpoint(ctx context.Context, s *container.Sandbox, dir string) (provider.Checkpoint, error) {
	p := placement{RootOnHost: !s.Launch.Plan.RuntimeKeepsRoot, MountsOnHost: !s.Launch.RuntimeKeepsMounts}
	if p.MountsOnHost {
		p.Slots, p.LastSlot = s.Slots()
	}
	state, err := json.Marshal(p)
	if err != nil {
		return provider.Checkpoint{}, err
	}
	if err := s.Supervisor.ShareCheckpointDir(ctx, dir); err != nil {
		return provider.Checkpoint{}, err
	}
	if !s.Launch.Has(exactTimes) { // releases before that flag cannot save a TUN device that is in use
		if err := s.PrepareDump(ctx); err != nil {
			return provider.Checkpoint{}, err
		}
	}
	// Older releases compress by default, which would hide a secret from the scan of the memory.
	command := s.Launch.Command("checkpoint", "--leave-running", "--compression=none", "--image-path", supervisor.Memory)
	err = s.Supervisor.Run(ctx, command, nil)
	return provider.Checkpoint{State: state, HoldsChanges: !p.MountsOnHost, HoldsRootChanges: !p.RootOnHost}, err
}

// changes is [container.Runtime.Changes]. It reads each layer from the supervisor or from gVisor, whichever holds it.
func changes(ctx context.Context, s *container.Sandbox, layers map[int]provider.TreeWriter) error {
	inRuntime := map[int]provider.TreeWriter{}
	onHost := map[int]provider.TreeWriter{}
	for layer, w := range layers {
		if s.Launch.RuntimeKeeps(layer) {
			inRuntime[layer] = w
		} else {
			onHost[layer] = w
		}
	}
	if err := s.Supervisor.Changes(ctx, onHost); err != nil || len(inRuntime) == 0 {
		return err
	}
	read := func(r io.Reader) error { return splitLayers(r, inRuntime) }
	if err := s.Supervisor.Run(ctx, s.Launch.Command("tar", "rootfs-upper"), read); err != nil {
		return err
	}
	return s.Supervisor.Sync(ctx) // gVisor's own overlay has its contents on the same disk
}
