package persist

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/provider"
)

// diskName is the one file in the sealed part that holds a microVM's disk.
const diskName = "disk"

// fixedByMemory returns the parts of a description that running processes cannot have changed
// under them. Snapshots store these words, so they cannot be reworded.
func fixedByMemory(d description.Sandbox) map[string]string {
	var binds []string
	for _, bind := range d.Settings.Binds {
		text := strconv.Quote(bind.Guest)
		if bind.Writable {
			text += ":rw"
		}
		if bind.Sockets {
			text += ":sockets"
		}
		binds = append(binds, text)
	}
	fixed := map[string]string{
		"the list of binds":       fmt.Sprint(binds),
		"allowing new privileges": fmt.Sprint(d.Settings.AllowNewPrivileges),
	}
	fixed["running containers"] = "" // as in a snapshot that is older than that feature
	if d.Settings.HasContainers() {
		fixed["running containers"] = "allowed"
	}
	for _, l := range description.Limits {
		fixed[limitKey(l)] = l.Format(l.Get(d.Actual.Limits))
	}
	return fixed
}

func limitKey(l description.Limit) string { return "the " + l.Name + " limit" }

// checkResumable refuses memory that was saved under another description.
func checkResumable(saved *catalog.Memory, d description.Sandbox) error {
	have := fixedByMemory(d)
	// A container's memory and processes are bounded from outside it, so memory that was saved
	// without such a limit can be given one. A microVM has the size that it booted with.
	if d.Actual.Isolation == provider.Container || d.Actual.Isolation == provider.UserKernel {
		for _, l := range description.Limits {
			isOutside := l.Feature == provider.MemoryLimit || l.Feature == provider.ProcessLimit
			if isOutside && l.Get(saved.Limits) == 0 {
				delete(have, limitKey(l))
			}
		}
	}
	return needs.Check(saved.Needs, have)
}

// checkpoint adds the running processes to a manifest that has the files, and returns what is to be sealed with it.
func (s *Sandbox) checkpoint(
	ctx context.Context, r *saveTx, manifest *catalog.Manifest,
) (sealed *catalog.Secrets, err error) {
	write, release, err := s.prepareCheckpoint(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, release()) }()
	image := r.newSealer(ctx, s.lastMemory, s.lastSave(), s.origin.From.ID)
	defer image.close()

	err = s.secrets.WithGatewayFixed(ctx, func() error {
		d := s.description.Get()
		sealed = &catalog.Secrets{Marked: d.Marked, Masked: s.secrets.SuspectedSecrets(), Timeouts: s.life.CommandTimeouts()}
		if d.HasGateway {
			sealed.Gateway = d.Settings.Gateway
		}
		return s.WithoutTerms(func() error {
			c, err := write(image)
			s.describeMemory(manifest, d, c)
			sealed.Engine = c.State
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return sealed, image.finish(manifest.Memory, sealed)
}

// A checkpointWriter has the engine write its checkpoint into image.
type checkpointWriter func(image *sealer) (provider.Checkpoint, error)

// prepareCheckpoint returns the engine's way to write a checkpoint. Unless the engine streams it, that needs a directory
// and room in memory, which release gives back.
func (s *Sandbox) prepareCheckpoint(ctx context.Context) (_ checkpointWriter, release func() error, _ error) {
	if streamer, ok := s.instance.(provider.MemoryStreamer); ok && streamer.StreamsMemory() {
		write := func(image *sealer) (provider.Checkpoint, error) { return image.addStream(ctx, streamer) }
		return write, func() error { return nil }, nil
	}
	checkpointer, ok := s.instance.(provider.Checkpointer)
	if !ok {
		return nil, nil, fmt.Errorf("%s declares memory persistence but cannot checkpoint: %w",
			s.engine.Name(), errors.ErrUnsupported)
	}
	unreserve, err := s.options().Budget.ReserveForSnapshot(ctx, s.imageSize(ctx))
	if err != nil {
		return nil, nil, err
	}
	lease, dir, err := s.space.store.leaseMemoryDir()
	if err != nil {
		unreserve()
		return nil, nil, err
	}
	write := func(image *sealer) (provider.Checkpoint, error) { return image.addFiles(ctx, checkpointer, dir) }
	return write, func() error {
		defer unreserve()
		return lease.Remove()
	}, nil
}

// lastSave returns the id of the name's head, or "".
func (s *Sandbox) lastSave() string {
	if s.name == nil {
		return ""
	}
	head, _ := s.name.Head() // without it, the next save only shares less
	return head.Snapshot
}

// imageSize estimates the bytes that a checkpoint takes in memory.
func (s *Sandbox) imageSize(ctx context.Context) (size int64) {
	if meter, ok := s.instance.(provider.Meter); ok {
		size = meter.Usage().Memory
	} else if meter, ok := s.instance.(provider.RemoteMeter); ok {
		usage, _ := meter.Measure(ctx) // what fails this fails the checkpoint too
		size = usage.Memory
	}
	if actual := s.description.Get().Actual; actual.Isolation == provider.MicroVM {
		return max(size, actual.Limits.Memory) // it writes out the pages that it never touched too
	}
	return size
}

// describeMemory fills in manifest.Memory, and the tree that each layer is to lie on at a resume.
// That is the layer's present tree, unless the checkpoint has the guest's changes itself.
func (s *Sandbox) describeMemory(manifest *catalog.Manifest, d description.Sandbox, c provider.Checkpoint) {
	manifest.Memory = &catalog.Memory{
		Provider: d.Actual.Provider,
		Limits:   d.Actual.Limits,
		Needs:    description.Merged(fixedByMemory(d), c.Needs),
		Shared:   c.Shared,
		Lower:    manifest.Root,
	}
	if c.HoldsChanges || c.HoldsRootChanges {
		manifest.Memory.Lower = s.base.Tree
	}
	for i := range manifest.Mounts {
		manifest.Mounts[i].Lower = manifest.Mounts[i].Tree
		if c.HoldsChanges {
			manifest.Mounts[i].Lower = s.mounts[i].lower.Tree
		}
	}
}
