package persist

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/tree"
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
	checkpointer, ok := s.instance.(provider.Checkpointer)
	if !ok {
		return nil, fmt.Errorf("%s declares memory persistence but cannot checkpoint: %w",
			s.engine.Name(), errors.ErrUnsupported)
	}
	unreserve, err := s.options().Budget.ReserveForSnapshot(ctx, s.imageSize(ctx))
	if err != nil {
		return nil, err
	}
	defer unreserve()
	lease, dir, err := s.space.store.leaseMemoryDir()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, lease.Remove()) }()

	err = s.secrets.WithGatewayFixed(ctx, func() error {
		d := s.description.Get()
		sealed = &catalog.Secrets{Marked: d.Marked, Masked: s.secrets.SuspectedSecrets(), Timeouts: s.life.CommandTimeouts()}
		if d.HasGateway {
			sealed.Gateway = d.Settings.Gateway
		}
		save := func(c provider.Checkpoint) error {
			s.describeMemory(manifest, d, c)
			sealed.Engine = c.State
			return r.seal(ctx, dir, c.Disk, manifest.Memory, sealed)
		}
		return s.WithoutTerms(func() error { return checkpointer.Checkpoint(ctx, dir, save) })
	})
	if err == nil && manifest.Memory == nil {
		return nil, errors.New("the engine wrote no checkpoint")
	}
	return sealed, err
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

// seal encrypts the memory image in dir, and the disk if there is one, into the store.
// It looks only for the egress secrets, since the caller knows that a command was given the others.
func (r *saveTx) seal(
	ctx context.Context, dir, disk string, memory *catalog.Memory, sealed *catalog.Secrets,
) (err error) {
	scanner := catalog.NewScanner(r.egressSecrets)
	parts := map[string]func(provider.TreeWriter) error{}
	parts[catalog.MemoryPart] = func(w provider.TreeWriter) error {
		walker := tree.Walker{Copier: tree.Copier{FindHoles: true}}
		return walker.WalkDir(ctx, dir, scanner.Over("(memory)", r.meter.Over(w)))
	}
	if disk != "" {
		parts[catalog.DiskPart] = func(w provider.TreeWriter) error {
			return tree.WalkFile(ctx, disk, diskName, scanner.Over("(disk)", r.meter.Over(w)))
		}
	}
	memory.Sealed, sealed.Key, err = r.tx.Seal(parts)
	refusal := r.refuseFindings(scanner)
	return cmp.Or(err, refusal)
}

// prepareResume decrypts the origin's memory for the engine.
func (s *Sandbox) prepareResume(ctx context.Context) (*provider.Resume, error) {
	o := &s.origin
	if err := checkResumable(o.From.Memory, s.description.Get()); err != nil {
		return nil, err
	}
	s.memory = s.space.acquireMemoryCopy(o.From.ID)
	if err := s.memory.fill(func(dir string) error { return s.unseal(ctx, catalog.MemoryPart, dir) }); err != nil {
		return nil, err
	}
	resume := &provider.Resume{
		Needs: o.From.Memory.Needs, State: o.sealed.Engine, Shared: o.From.Memory.Shared,
		Dir: s.memory.dir, WriteDisk: s.unsealDisk,
	}
	for _, m := range o.resumed {
		resume.Mounts = append(resume.Mounts, s.forEngine(m))
	}
	return resume, nil
}

// unseal decrypts one part of the origin's memory into dir.
func (s *Sandbox) unseal(ctx context.Context, part, dir string) error {
	return s.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		return tree.Extract(dir, tree.ExtractOptions{}, func(w provider.TreeWriter) error {
			return t.Unseal(ctx, s.origin.From, s.origin.sealed, part, tree.Rewrite(w, tree.MakePlain))
		})
	})
}

func (s *Sandbox) unsealDisk(ctx context.Context, target string) error {
	return tree.TakeFile(target, diskName, func(dir string) error { return s.unseal(ctx, catalog.DiskPart, dir) })
}
