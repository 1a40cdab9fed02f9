package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strconv"

	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const diskName = "disk"

// needsOf is the part of a spec that running processes cannot have changed under them. Snapshots hold these words.
func needsOf(spec Spec, enforced Limits) map[string]string {
	var binds []string
	for _, bind := range spec.Binds {
		if binds = append(binds, strconv.Quote(bind.Guest)); bind.Writable {
			binds[len(binds)-1] += ":rw"
		}
	}
	have := map[string]string{"the list of binds": fmt.Sprint(binds), "allowing new privileges": fmt.Sprint(spec.AllowNewPrivileges)}
	for _, l := range limits {
		have["the "+l.name+" limit"] = l.format(l.get(enforced))
	}
	return have
}

// leaseMemory returns a private directory in memory, which goes with its lease.
func (s *shared) leaseMemory() (_ *state.Lease, dir string, _ error) {
	place, err := hostfs.Resolve(s.cfg.MemoryDir)
	if err != nil || !hostfs.IsInMemory(place) {
		return nil, "", &Obstacle{Reason: s.cfg.MemoryDir + " is not a tmpfs, so a memory image would reach a disk", Remedy: "set Config.MemoryDir"}
	}
	lease, err := s.state.Acquire(state.Record{MemoryDir: place})
	if err != nil {
		return nil, "", err
	}
	dir = filepath.Join(lease.Memory(), "image")
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, "", errors.Join(err, lease.Remove())
	}
	return lease, dir, nil
}

// readMemory adds the running processes to a manifest that has the files.
func (r *reading) readMemory(ctx context.Context, m *catalog.Manifest) (secrets *catalog.Secrets, err error) {
	b := r.box
	engine, ok := b.instance.(provider.Checkpointer)
	if !ok {
		return nil, fmt.Errorf("%s declares memory persistence but cannot checkpoint: %w", b.info.Provider, errors.ErrUnsupported)
	}
	size := b.measure().Memory
	if b.info.Isolation == MicroVM { // which writes out the pages that it never touched too
		size = max(size, b.info.Limits.Memory)
	}
	release, err := b.shared.reserveImage(ctx, size)
	if err != nil {
		return nil, err
	}
	defer release()
	lease, dir, err := b.shared.leaseMemory()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, lease.Remove()) }()

	gateway, releaseGateway, err := b.holdGateway(ctx) // or the guest could get one that the snapshot does not know of
	if err != nil {
		return nil, err
	}
	defer releaseGateway()
	b.mu.Lock()
	spec := b.spec
	b.mu.Unlock()
	secrets = &catalog.Secrets{Marked: b.Info().Marked, Masked: b.guessedSecrets(), Timeouts: b.deadlines.timeLeft()}
	if gateway != nil {
		if secrets.Gateway, err = gateway.Identity().MarshalBinary(); err != nil {
			return nil, err
		}
	}
	err = engine.Checkpoint(ctx, dir, func(c provider.Checkpoint) (err error) {
		m.Memory = &catalog.Memory{
			Provider: b.info.Provider, Limits: b.info.Limits, Needs: needsOf(spec, b.info.Limits),
			Shared: c.Shared, Lower: m.Root,
		}
		maps.Copy(m.Memory.Needs, c.Needs)
		for i := range m.Mounts {
			if m.Mounts[i].Lower = m.Mounts[i].Tree; c.HoldsChanges {
				m.Mounts[i].Lower = b.mounts[i].lower.Tree
			}
		}
		if c.HoldsChanges || c.HoldsRootChanges {
			m.Memory.Lower = b.base.Tree
		}
		secrets.Engine = c.State
		return r.seal(ctx, dir, c.Disk, m.Memory, secrets)
	})
	if err == nil && m.Memory == nil {
		err = errors.New("the engine wrote no checkpoint")
	}
	return secrets, err
}

// seal looks only for the secrets that were never to enter, since the caller knows of the others.
func (r *reading) seal(ctx context.Context, dir, disk string, memory *catalog.Memory, secrets *catalog.Secrets) (err error) {
	scanner := catalog.NewScanner(r.secrets.outside)
	parts := map[string]func(provider.TreeWriter) error{catalog.MemoryPart: func(w provider.TreeWriter) error {
		walker := tree.Walker{Copier: tree.Copier{FindHoles: true}}
		return walker.WalkDir(ctx, dir, scanner.Over("(memory)", r.meter.Over(w)))
	}}
	if disk != "" {
		parts[catalog.DiskPart] = func(w provider.TreeWriter) error {
			walker := tree.Walker{Skip: func(name string) bool { return name != filepath.Base(disk) }}
			return walker.WalkDir(ctx, filepath.Dir(disk), tree.Rewrite(scanner.Over("(disk)", r.meter.Over(w)), func(e *provider.Entry) bool {
				if e.Path != "." {
					e.Path = diskName
				}
				return true
			}))
		}
	}
	memory.Sealed, secrets.Key, err = r.Seal(parts)
	return cmp.Or(err, r.refusalOf(scanner))
}

func (m *Manager) prepareResume(ctx context.Context, o *origin, have map[string]string) (*provider.Resume, error) {
	allowNewLimits(have, o.from.Memory.Limits, m.engine(o.from.Memory.Provider).Isolation())
	if err := needs.Check(o.from.Memory.Needs, have); err != nil {
		return nil, err
	}
	from, secrets := o.from, o.secrets
	unseal := func(ctx context.Context, part, dir string) error {
		return m.space.catalog.Do(ctx, func(t *catalog.Tx) error {
			return tree.Extract(dir, tree.ExtractOptions{}, func(w provider.TreeWriter) error {
				// An engine that was taken over may have left links. Its own user must be able to read the rest.
				return t.Unseal(ctx, from, secrets, part, tree.Rewrite(w, func(e *provider.Entry) bool {
					keep := e.Mode.IsDir() || e.Mode.IsRegular()
					if e.Mode, e.Xattrs = e.Mode.Type()|0o644, nil; e.Mode.IsDir() {
						e.Mode = fs.ModeDir | 0o755
					}
					return keep
				}))
			})
		})
	}
	o.memory = m.workingCopy(from.ID)
	if err := o.memory.fill(func(dir string) error { return unseal(ctx, catalog.MemoryPart, dir) }); err != nil {
		return nil, err
	}
	resume := &provider.Resume{Needs: from.Memory.Needs, State: secrets.Engine, Dir: o.memory.dir}
	resume.WriteDisk = func(ctx context.Context, path string) error {
		dir, err := os.MkdirTemp(filepath.Dir(path), "")
		if err == nil {
			err = unseal(ctx, catalog.DiskPart, dir)
		}
		if err != nil {
			return err
		}
		return errors.Join(os.Rename(filepath.Join(dir, diskName), path), os.Remove(dir))
	}
	for _, held := range o.held {
		resume.Mounts = append(resume.Mounts, provider.Mount{Tree: held.lower.Dir, Guest: held.Path})
	}
	return resume, nil
}
