package persist

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// A Source is the kind of snapshot that a sandbox starts from.
type Source int

// The sources.
const (
	// UserSnapshot is one that a caller named. The sandbox's own snapshots descend from it.
	UserSnapshot Source = iota
	// OwnSave is a name's last save, or a fork's scratch snapshot. Nothing starts from it later.
	OwnSave
	// PoolSeed is the snapshot that a pool's members are cloned from.
	PoolSeed
)

// A Plan is the stored state that a sandbox is to start with.
type Plan struct {
	// Name is for a persistent sandbox. The default is its id.
	Name string
	Held HeldNames
	// From is zero if there is no snapshot.
	From   catalog.Snapshot
	Source Source
	// WithMemory resumes the memory in From. FilesOnly allows an image other than the one that From was taken over.
	WithMemory, FilesOnly bool
	// Inherited stands for secrets that From may hold, and whose values this process never had.
	Inherited catalog.Fingerprints
	// Mounts lie over those of From.
	Mounts []description.Mount
	// Resumed are the mounts in a resumed name's settings. After an apply, those name a later workspace than From does.
	Resumed []description.Mount
}

// An origin is a Plan that Prepare has carried out.
type origin struct {
	Plan
	// sealed is what a memory snapshot keeps under its key.
	sealed catalog.Secrets
	// resumed are the mounts that the memory has already, and fresh the others. Each leaves
	// its list when it becomes a layer, so what is in the lists is still to be released.
	resumed, fresh []*mount
	// resumedCount is the length that resumed had.
	resumedCount int
}

// FindSnapshot returns the snapshot that a sandbox is to start from. It fetches that, and
// the snapshots of the mounts, if only the bucket has them.
func (n *Namespace) FindSnapshot(
	ctx context.Context, id snapshot.ID, mounts []description.Mount,
) (found catalog.Snapshot, _ error) {
	err := n.Catalog.Do(ctx, func(t *catalog.Tx) (err error) {
		for _, m := range mounts { // these are wanted first, and are usually the smaller
			if m.Snapshot == "" || m.Volume != "" {
				continue
			}
			if _, err := n.load(ctx, t, m.Snapshot); err != nil {
				return fmt.Errorf("mount %s: %w", m.Path, err)
			}
		}
		found, err = n.load(ctx, t, id)
		return err
	})
	return found, err
}

// Prepare locks the sandbox's name and volumes, and checks out the trees that it starts with.
func (s *Sandbox) Prepare(ctx context.Context, plan Plan) error {
	s.origin = origin{Plan: plan}
	if err := s.lockOwnName(ctx); err != nil {
		return err
	}
	s.parent = plan.From.ID
	if plan.Source != UserSnapshot { // the other sources are temporary, so the lineage passes them by
		s.parent = plan.From.Parent
	}
	if plan.From.ID == "" && len(plan.Mounts) == 0 {
		return nil
	}
	return s.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		if plan.From.ID != "" { // it may have been removed since FindSnapshot
			if _, err := t.Load(plan.From.ID); err != nil {
				return err
			}
		}
		if err := s.prepareMounts(ctx, t); err != nil {
			return err
		}
		return s.prepareBase(ctx, t)
	})
}

func (s *Sandbox) lockOwnName(ctx context.Context) error {
	level := s.persistence()
	if level == provider.Ephemeral {
		return nil
	}
	if held := s.origin.Held.name; held != nil {
		s.setName(held.share(), level)
		return nil
	}
	lock, err := s.space.lockNew(ctx, cmp.Or(s.origin.Name, s.lease.ID))
	if err != nil {
		return err
	}
	s.setName(lock, level)
	return nil
}

func (s *Sandbox) prepareMounts(ctx context.Context, t *catalog.Tx) error {
	trees, err := s.planMounts(ctx, t)
	if err != nil {
		return err
	}
	all := slices.Concat(s.origin.resumed, s.origin.fresh)
	for i, m := range all {
		if err := s.checkFits(m.Mount, all[:i]); err != nil {
			return err
		}
		if trees[m].IsZero() {
			continue
		}
		if m.lower, err = s.checkOut(ctx, t, trees[m]); err != nil {
			return fmt.Errorf("mount %s: %w", m.Path, err)
		}
	}
	return nil
}

// planMounts lays the plan's mounts over the snapshot's, and returns the lower tree of each.
func (s *Sandbox) planMounts(ctx context.Context, t *catalog.Tx) (map[*mount]objects.Ref, error) {
	o := &s.origin
	trees := map[*mount]objects.Ref{}
	for _, asked := range o.Mounts {
		asked.Path = path.Clean(asked.Path)
		m := &mount{Mount: asked, isInherited: o.Held.name != nil}
		o.fresh = append(o.fresh, m)
		var err error
		if trees[m], err = s.space.findTree(ctx, t, m, o.Held.volumes[asked.Volume]); err != nil {
			return nil, fmt.Errorf("mount %s: %w", asked.Path, err)
		}
	}
	for _, stored := range o.From.Mounts {
		for _, had := range o.Resumed {
			if had.Path == stored.Path && had.MayBeWorkspace() {
				stored.From = string(had.Snapshot)
			}
		}
		m := &mount{
			Mount:       description.Mount{Path: stored.Path, Snapshot: snapshot.ID(stored.From)},
			parent:      stored.From,
			isPrivate:   o.Source == OwnSave,
			isInherited: true,
		}
		asked := slices.IndexFunc(o.fresh, func(other *mount) bool { return other.Path == stored.Path })
		if !o.WithMemory {
			if asked < 0 {
				o.fresh = append(o.fresh, m)
				trees[m] = stored.Tree
			}
			continue
		}
		// Resumed processes may have the mount's files open, so a mount in its place must have the same files.
		if asked >= 0 {
			m = o.fresh[asked]
			if trees[m] != stored.Tree {
				return nil, fmt.Errorf("%w: the snapshot's processes know other files at %s",
					provider.ErrIncompatible, stored.Path)
			}
			o.fresh = slices.Delete(o.fresh, asked, asked+1)
		}
		o.resumed = append(o.resumed, m)
		trees[m] = stored.Lower
	}
	o.resumedCount = len(o.resumed)
	slices.SortStableFunc(o.fresh, func(a, b *mount) int { return strings.Compare(a.Path, b.Path) })
	return trees, nil
}

func (s *Sandbox) prepareBase(ctx context.Context, t *catalog.Tx) (err error) {
	o := &s.origin
	base := o.From.Root
	if o.WithMemory {
		if o.sealed, err = t.SecretsOf(o.From); err != nil {
			return err
		}
		base = o.From.Memory.Lower
	}
	if base.IsZero() {
		return nil
	}
	if err := checkBase(t, base); err != nil {
		return err
	}
	s.base, err = s.checkOut(ctx, t, base)
	return err
}

// checkBase refuses a tree that would cover one of the engine's own directories.
func checkBase(t *catalog.Tx, base objects.Ref) error {
	top, err := t.Top(base)
	if err != nil {
		return err
	}
	for _, dir := range description.SystemDirs {
		_, found, err := t.Lookup(top, strings.TrimPrefix(dir, "/"))
		if err != nil {
			return err
		}
		if found {
			return objects.Corrupt("the snapshot has a %s of its own", dir)
		}
	}
	return nil
}

// FirstMounts lists the mounts that Prepare has found, for the gate to decide on.
func (s *Sandbox) FirstMounts() (mounts []description.Mount) {
	for _, m := range slices.Concat(s.origin.resumed, s.origin.fresh) {
		mounts = append(mounts, m.Mount)
	}
	return mounts
}

// ResumeState returns what the memory that is being resumed keeps beside the engine's state. It is zero without memory.
func (s *Sandbox) ResumeState() catalog.Secrets { return s.origin.sealed }

// Configure fills in the fields of an engine's configuration that concern stored state.
func (s *Sandbox) Configure(ctx context.Context, cfg *provider.Config) (err error) {
	o := &s.origin
	cfg.KeepMark = s.KeepMark()
	cfg.Base = s.base.Dir
	cfg.BaseSource = s.space.Catalog.Source(s.base.Tree)
	cfg.BaseID = s.base.Tree.String()
	cfg.FirstMounts = len(o.resumed) + len(o.fresh)
	if !o.FilesOnly {
		cfg.ImageID = o.From.ImageID
	}
	if o.WithMemory {
		cfg.Resume, err = s.prepareResume(ctx)
	}
	return err
}

// Started gives the sandbox its instance.
func (s *Sandbox) Started(instance provider.Instance) {
	o := &s.origin
	s.instance = instance
	s.guestFiles, _ = instance.(provider.Saver)
	if s.memory != nil && o.Source == UserSnapshot { // the others are not restored again, or only by their pool
		s.memory.keepWarm()
	}
	if s.memory != nil && !o.From.Memory.Shared { // the engine has read the image, and does not map it
		s.memory.release()
		s.memory = nil
	}
	s.showLossesOf(s.name)
	for _, m := range o.resumed {
		s.adopt(m)
	}
	o.resumed = nil
}

// RestoreRoot lets resumed processes go on or, without memory, gives the root's files their owners.
func (s *Sandbox) RestoreRoot(ctx context.Context) error {
	actual := s.description.Get().Actual
	if s.guestFiles == nil && actual.Capabilities.Persistence > provider.Ephemeral {
		return fmt.Errorf("the engine declares persistence but cannot save: %w", errors.ErrUnsupported)
	}
	if !s.origin.WithMemory {
		return s.restoreOwners(ctx, s.base, "/")
	}
	if err := s.WriteJournal(); err != nil { // what the processes write from here on must be salvaged
		return err
	}
	return s.guestFiles.Thaw(ctx)
}

// FinishStart attaches the mounts that the sandbox starts with, and gives a new name its first save.
func (s *Sandbox) FinishStart(ctx context.Context) error {
	if err := s.attachFirstMounts(ctx); err != nil {
		return err
	}
	o := &s.origin
	if s.name == nil || o.Source == OwnSave {
		return nil
	}
	// The journal comes first, so that a name is neither made nor rolled back if that fails.
	if err := s.WriteJournal(); err != nil {
		return err
	}
	return s.recordStart(ctx, o.From.Root, o.From.Mounts[:o.resumedCount])
}

func (s *Sandbox) attachFirstMounts(ctx context.Context) error {
	o := &s.origin
	if len(o.fresh) == 0 {
		return nil
	}
	for len(o.fresh) > 0 {
		if err := s.attach(ctx, o.fresh[0]); err != nil {
			return fmt.Errorf("mount %s: %w", o.fresh[0].Path, err)
		}
		o.fresh = o.fresh[1:]
	}
	return s.EnsureWorkingDir(ctx)
}

// EnableSalvage is the last step before a caller has the sandbox. From then on, its files are saved whatever ends it.
func (s *Sandbox) EnableSalvage() error {
	if err := s.sync(); err != nil {
		s.markSaved()
		return err
	}
	s.isSaved = false
	return nil
}
