package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/ledger"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/snapshot"
)

// A step is how a sandbox comes to start, as its log puts it.
type step string

const (
	created    step = "create"
	resumed    step = "resume"
	forked     step = "fork"
	rolledBack step = "rollback"
	cloned     step = "clone"
)

// An inheritance is what a sandbox has from its last save, its parent, or the one that it replaces.
type inheritance struct {
	step step
	// log is the one to go on with, and parent the head of the one to cite.
	log    string
	parent audit.Head

	name     *nameLock
	volumes  map[string]*nameLock
	identity *egress.Identity
	// late holds the values that were given to commands, by name.
	late map[string][]string
	// seen holds the values that egress secrets have had, and spent what counts against the policy's budgets.
	seen  []seenValue
	spent egress.Spent
	// guessed holds what the parent's log masks, and formerEnv the variables that a resume may have replaced.
	guessed   [][]byte
	formerEnv map[string]string
	// createdFrom is as in a box.
	createdFrom snapshot.ID
	// fromName says that Spec.From is the name's last save.
	fromName bool
	// keepsRoot says that a pool's member is to be claimed with its files persistent.
	keepsRoot bool
	// isScratch says that it is a pool's snapshot, which is no part of a lineage.
	isScratch bool

	// These say how it gets its share of the budget.
	manner   ledger.Manner
	giveWay  func()
	isPooled bool
}

// takeInheritance keeps those parts that the gate and the gateway need, before either is used.
func (b *box) takeInheritance(in inheritance, req request) {
	b.seen.inherit(in.seen)
	b.spentBefore, b.createdFrom = in.spent, in.createdFrom
	if in.step == "" { // it is created, and inherits nothing
		b.createdFrom = req.From
	}
}

// An origin is the stored state that a sandbox starts with.
type origin struct {
	// from is zero if there is no snapshot.
	from    catalog.Snapshot
	secrets catalog.Secrets
	// isWarm says that the snapshot's memory is to be resumed.
	isWarm bool

	base catalog.Checkout
	// held are the mounts that the memory has already, and fresh the others.
	held, fresh []*mount
	memory      *workingCopy
}

func (o *origin) release() {
	o.base.Close()
	for _, m := range slices.Concat(o.held, o.fresh) {
		m.release()
	}
	o.memory.release()
}

// inherit fills in a spec from the snapshot that it names. The result is still to
// be admitted, so the snapshot grants nothing.
func (m *Manager) inherit(ctx context.Context, spec Spec) (_ Spec, o origin, err error) {
	if spec.From == "" {
		return spec, o, nil
	}
	err = m.space.catalog.Do(ctx, func(t *catalog.Tx) error {
		// What is mounted is wanted first, and is usually the smaller.
		for _, mount := range spec.Mounts {
			if mount.Snapshot != "" && mount.Volume == "" {
				if _, err := m.space.load(ctx, t, mount.Snapshot); err != nil {
					return fmt.Errorf("mount %s: %w", mount.Path, err)
				}
			}
		}
		o.from, err = m.space.load(ctx, t, spec.From)
		return err
	})
	switch {
	case err != nil:
		return spec, o, err
	case o.from.Kind == Directory:
		return spec, o, invalid("spec", fmt.Errorf("snapshot %.12s is of a directory; mount it instead", o.from.ID))
	}
	// An image that is the host's own files is for the caller to name.
	if ref, _ := imageref.Parse(o.from.Image); spec.Image == "" && o.from.Image != m.cfg.DefaultImage {
		if ref.Path != "" || ref.Kind == imageref.Host {
			return spec, o, invalid("spec", fmt.Errorf("snapshot %.12s was taken over %.200q; name that image to allow it", o.from.ID, o.from.Image))
		}
		spec.Image = o.from.Image
	}
	spec.User = orInherited(spec.User, o.from.User, spec.Reset, ResetUser)
	spec.Dir = orInherited(spec.Dir, o.from.Dir, spec.Reset, ResetDir)
	if o.isWarm = o.from.Memory != nil && !spec.FilesOnly; !o.isWarm {
		return spec, o, nil
	}
	memory := o.from.Memory
	if spec.Provider = cmp.Or(spec.Provider, memory.Provider); spec.Provider != memory.Provider || m.engine(spec.Provider) == nil {
		return spec, o, fmt.Errorf("%w: its memory needs the provider %.64q", ErrIncompatible, memory.Provider)
	}
	for _, l := range limits {
		l.set(&spec.Limits, cmp.Or(l.get(spec.Limits), l.get(memory.Limits)))
	}
	return spec, o, nil
}

// gather claims and checks out all that the sandbox starts with, mounts first.
func (b *box) gather(ctx context.Context, o *origin, req request, in inheritance) error {
	if req.From == "" && len(req.Mounts) == 0 {
		return nil
	}
	m := b.manager()
	return m.space.catalog.Do(ctx, func(t *catalog.Tx) (err error) {
		if o.from.ID != "" { // it may have been removed since
			if _, err := t.Load(o.from.ID); err != nil {
				return err
			}
		}
		trees, err := m.planMounts(ctx, t, o, req, in)
		if err != nil {
			return err
		}
		all := slices.Concat(o.held, o.fresh)
		for i, mount := range all {
			if err := checkFits(mount.Mount, all[:i], req.Binds); err != nil {
				return err
			}
			if !trees[mount].IsZero() {
				if mount.lower, err = b.checkOut(ctx, t, trees[mount]); err != nil {
					return fmt.Errorf("mount %s: %w", mount.Path, err)
				}
			}
		}
		base := o.from.Root
		if o.isWarm {
			if o.secrets, err = t.SecretsOf(o.from); err != nil {
				return err
			}
			base = o.from.Memory.Lower
		}
		if base.IsZero() {
			return nil
		}
		if err := checkBase(t, base); err != nil {
			return err
		}
		o.base, err = b.checkOut(ctx, t, base)
		return err
	})
}

func checkBase(t *catalog.Tx, base objects.Ref) error {
	top, err := t.Top(base)
	for _, dir := range systemDirs {
		if _, found, lookupErr := t.Lookup(top, dir[1:]); found {
			return objects.Corrupt("it has a %s of its own", dir)
		} else if err == nil {
			err = lookupErr
		}
	}
	return err
}

// planMounts lays the spec's mounts over the snapshot's, and returns the tree of each.
func (m *Manager) planMounts(ctx context.Context, t *catalog.Tx, o *origin, req request, in inheritance) (map[*mount]objects.Ref, error) {
	trees := map[*mount]objects.Ref{}
	for _, asked := range req.Mounts {
		asked.Path = path.Clean(asked.Path)
		next := &mount{Mount: asked, isStored: in.name != nil}
		o.fresh = append(o.fresh, next)
		var err error
		if trees[next], err = m.findTree(ctx, t, next, in.volumes[asked.Volume]); err != nil {
			return nil, fmt.Errorf("mount %s: %w", asked.Path, err)
		}
	}
	for _, stored := range o.from.Mounts {
		kept := &mount{Mount: Mount{Path: stored.Path, Snapshot: snapshotID(stored.From)}, parent: stored.From, isPrivate: in.fromName, isStored: true}
		i := slices.IndexFunc(o.fresh, func(other *mount) bool { return other.Path == stored.Path })
		switch {
		case !o.isWarm && i < 0:
			o.fresh, trees[kept] = append(o.fresh, kept), stored.Tree
			continue
		case !o.isWarm:
			continue
		case i >= 0 && trees[o.fresh[i]] != stored.Tree:
			return nil, fmt.Errorf("%w: its processes know other files at %s", ErrIncompatible, stored.Path)
		case i >= 0:
			kept = o.fresh[i]
			o.fresh = slices.Delete(o.fresh, i, i+1)
		}
		o.held, trees[kept] = append(o.held, kept), stored.Lower
	}
	slices.SortStableFunc(o.fresh, func(a, b *mount) int { return strings.Compare(a.Path, b.Path) })
	return trees, nil
}

// suggestFilesOnly adds the way out to an error about a snapshot that does not fit.
func suggestFilesOnly(err error) error {
	if errors.Is(err, ErrIncompatible) {
		return fmt.Errorf("%w; to go on regardless, start from its files only", err)
	}
	return err
}
