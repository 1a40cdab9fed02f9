package sandbox

import (
	"context"
	"errors"
	"fmt"
	"path"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/snapshot"
)

// This file has the calls on a running sandbox's state: mounts, snapshots and persistence.

func (s *sandbox) Mount(ctx context.Context, m Mount) (err error) {
	ctx, end := s.begin(ctx, "mount")
	defer end(&err)
	if err := s.life.Check(lifecycle.Work); err != nil {
		return err
	}
	return s.mount(ctx, description.Mount(m), gate.MountAction(description.Mount(m)))
}

// mount has the gate decide on action, and then adds the mount.
func (s *sandbox) mount(ctx context.Context, m description.Mount, action audit.Action) error {
	if err := m.Check(); err != nil {
		return errs.Invalid("mount", err)
	}
	receipt, err := s.gate.Pass(ctx, action)
	if err != nil {
		return err
	}
	err = s.exclusive(ctx, lifecycle.Work, Directory, func(ctx context.Context) error {
		return s.persist.WithoutTerms(func() error {
			if err := s.persist.Mount(ctx, m); err != nil {
				return err
			}
			s.persist.Refresh()
			return nil
		})
	})
	return receipt.Finish(err)
}

// SnapshotOptions say what to take. The zero value takes the filesystem: all
// changes over the image, and the mounted directories other than volumes.
type SnapshotOptions struct {
	// Dir, if set, takes only that directory, with the mounts in it but not the binds.
	Dir string
	// Exclude lists paths, relative to Dir, to leave out.
	Exclude []string

	// Memory takes the running processes too, and the volumes, which they may have open.
	Memory bool
	// EvenIfMarked takes the memory although it may hold one of [Cmd.Secrets].
	EvenIfMarked bool

	Labels map[string]string

	_ [0]func() // so that it can gain fields of any type
}

const maxExcluded = 1024

func (o SnapshotOptions) check() error {
	switch {
	case o.Dir != "" && o.Memory:
		return errors.New("a snapshot is of a directory or of the memory, not both")
	case o.Dir == "" && len(o.Exclude) > 0:
		return errors.New("only a directory snapshot can exclude paths")
	case len(o.Exclude) > maxExcluded:
		return fmt.Errorf("%w: %d paths are excluded, and the most is %d", ErrLimit, len(o.Exclude), maxExcluded)
	}
	for _, name := range o.Exclude {
		if clean := path.Clean(name); path.IsAbs(clean) || clean == "." || tree.Within("..", clean) {
			return fmt.Errorf("excluded path %q must be relative, and lie inside the directory", name)
		}
	}
	return errors.Join(description.CheckText(o.Dir), description.CheckText(o.Exclude...), catalog.CheckLabels(o.Labels))
}

func (s *sandbox) Snapshot(ctx context.Context, asked SnapshotOptions) (_ snapshot.ID, err error) {
	ctx, end := s.begin(ctx, "snapshot")
	defer end(&err)
	if err := asked.check(); err != nil {
		return "", errs.Invalid("options", err)
	}
	opts := persist.SnapshotOptions{
		Exclude: asked.Exclude, Memory: asked.Memory, EvenIfMarked: asked.EvenIfMarked, Labels: asked.Labels,
	}
	if asked.Dir != "" {
		opts.Dir = s.description.Get().Abs(asked.Dir)
	}
	if err := s.gate.RequireSecretsKnown(ctx); err != nil {
		return "", fmt.Errorf("snapshot: %w", err)
	}
	id, err := s.passSnapshot(ctx, "take", opts, func(ctx context.Context) (snapshot.ID, error) {
		return s.persist.Snapshot(ctx, opts)
	})
	if err != nil {
		return "", fmt.Errorf("snapshot: %w", err)
	}
	if err := s.manager.Load().space.ShareSnapshot(ctx, id); err != nil {
		return "", err
	}
	return id, nil
}

// passSnapshot has the gate decide on a snapshot for some use, and then runs take exclusively.
func (s *sandbox) passSnapshot(
	ctx context.Context, use string, opts persist.SnapshotOptions, take func(context.Context) (snapshot.ID, error),
) (id snapshot.ID, _ error) {
	if err := s.life.Check(lifecycle.Save); err != nil {
		return "", err
	}
	action := audit.Action{Kind: audit.Snapshot, Op: use, Mode: opts.Level().String(), Path: opts.Dir}
	receipt, err := s.gate.Pass(ctx, action)
	if err != nil {
		return "", err
	}
	err = s.exclusive(ctx, lifecycle.Save, opts.Level(), func(ctx context.Context) (err error) {
		id, err = take(ctx)
		return err
	})
	receipt.Record(audit.Outcome{Snapshot: string(id)}, err)
	return id, err
}

// A scratch is a snapshot for forks or a pool's clones, with the head of the log that theirs are to cite.
type scratch struct {
	*persist.Scratch
	head audit.Head
}

// takeScratch returns a snapshot that must be removed.
func (s *sandbox) takeScratch(ctx context.Context, use string, opts persist.SnapshotOptions) (scratch, error) {
	var taken *persist.Scratch
	_, err := s.passSnapshot(ctx, use, opts, func(ctx context.Context) (_ snapshot.ID, err error) {
		if taken, err = s.persist.TakeScratch(ctx, opts); err != nil {
			return "", err
		}
		return taken.ID, nil
	})
	if err != nil {
		return scratch{}, err
	}
	head, err := s.gate.Head()
	if err != nil {
		return scratch{}, errors.Join(err, taken.Remove(ctx))
	}
	return scratch{taken, head}, nil
}

func (s *sandbox) SetPersistence(ctx context.Context, level Persistence, name string) (err error) {
	ctx, end := s.begin(ctx, "set-persistence")
	defer end(&err)
	if err := checkPersistence(level, name); err != nil {
		return errs.Invalid("persistence", err)
	}
	err = s.exclusive(ctx, lifecycle.SetName, level, func(ctx context.Context) error {
		return s.persist.SetPersistence(ctx, level, name)
	})
	if err != nil {
		return err
	}
	s.gate.NotePersistence(level)
	return s.persist.UpdateTerms()
}

// KeptLabel marks a name under which an ephemeral sandbox's files were kept: see [Sandbox.Keep].
// Its value is "true". Such a name is deleted after the snapshots' retention, unless it is resumed.
const KeptLabel = description.KeptLabel

// KeepOptions say what [Sandbox.Keep] keeps, and when.
type KeepOptions struct {
	// Filesystem keeps every file, and not only the workspace and the other mounts, if the
	// engine can. With [Spec.KeepFiles] every engine can.
	Filesystem bool
	// AtClose keeps the files even if the sandbox is closed.
	AtClose bool

	_ [0]func() // so that it can gain fields of any type
}

func (s *sandbox) Keep(ctx context.Context, opts KeepOptions) error {
	level := Directory
	if opts.Filesystem && !s.actual().Guest.VolatileRoot {
		level = Filesystem
	}
	if opts.AtClose { // first, so that a Close keeps the workspace even if the rest fails
		s.persist.KeepAtClose()
	}
	return s.exclusive(ctx, lifecycle.Save, level, func(context.Context) error { return s.persist.Keep(level) })
}
