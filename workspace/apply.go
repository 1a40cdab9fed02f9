package workspace

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// Apply makes the changes in the checkout: all that are not skipped, or none. If
// any may not leave, or has changed on the host meanwhile, it returns an [*Error].
// A file that already is as the guest left it is no conflict. If the process dies
// midway, the next Capture, Open or Apply with this store puts everything back.
func (c *Changes) Apply(ctx context.Context, r Review) error {
	return c.done(actionApply, c.apply(ctx, r))
}

func (c *Changes) apply(ctx context.Context, r Review) error {
	changes, err := c.chosen(r)
	if err != nil {
		return err
	}
	var first plan
	if err := c.planning(ctx, changes, func(p plan) error { first = p; return nil }); err != nil {
		return err
	}
	if err := c.decide(ctx, actionApply, r, changes, first.verdicts); err != nil {
		return err
	}
	// The checkout may have changed while the gate waited.
	return c.planning(ctx, changes, func(p plan) error {
		var stopped Error
		for _, ch := range changes {
			stopped.add(ch.Path, p.verdicts[ch])
		}
		if len(stopped.Files) > 0 || len(p.pending) == 0 {
			return stopped.orNil()
		}
		return p.carryOut(ctx)
	})
}

// A plan is what applying changes to the checkout would take now.
type plan struct {
	root     *os.Root
	forest   merkle.Forest
	layout   *layout
	verdicts map[*change]error
	pending  []*change
}

// planning gives use a plan, and keeps other users of the store from the checkout meanwhile.
func (c *Changes) planning(ctx context.Context, changes []*change, use func(plan) error) error {
	return c.workspace.alone(ctx, func() error {
		root, err := hostfs.OpenRoot(c.workspace.record.Dir)
		if err != nil {
			return fmt.Errorf("open the checkout %s: %w", c.workspace.record.Dir, fileops.Cause(err))
		}
		defer root.Close()
		return c.inForest(ctx, func(forest merkle.Forest) (err error) {
			p := plan{root: root, forest: forest, layout: c.hostLayout()}
			if p.verdicts, err = c.refusals(ctx, forest, changes); err != nil {
				return err
			}
			if err := p.findConflicts(ctx, changes); err != nil {
				return err
			}
			return use(p)
		})
	})
}

func (p *plan) findConflicts(ctx context.Context, changes []*change) error {
	for _, ch := range changes {
		if err := ctx.Err(); err != nil {
			return err
		}
		if p.verdicts[ch] != nil {
			continue
		}
		switch applied, err := p.isApplied(ch); {
		case err != nil:
			return &FileError{ch.Path, fileops.Cause(err)}
		case applied:
			continue
		}
		if p.pending = append(p.pending, ch); !ch.old.exists() {
			continue
		}
		if same, err := ch.old.expected().isAt(p.root, ch.old.path); err != nil {
			return &FileError{ch.Path, fileops.Cause(err)}
		} else if !same {
			p.verdicts[ch] = ErrConflict
		}
	}
	err := p.layout.try(ctx, p.pending)
	for ch, verdict := range p.layout.verdicts {
		p.verdicts[ch] = cmp.Or(p.verdicts[ch], verdict)
	}
	for ch, verdict := range p.verdicts {
		if ch.Op == Renamed && errors.Is(verdict, ErrConflict) {
			p.verdicts[ch] = fmt.Errorf("%w, here or as %.256q", verdict, ch.OldPath)
		}
	}
	return err
}

func (p *plan) isApplied(ch *change) (bool, error) {
	if ch.Op == Removed || ch.Op == Renamed {
		if old := p.layout.find(ch.old.path); old != nil && (!old.isDir || !p.layout.newDirs[old.path]) {
			return false, nil
		}
	}
	if !ch.current.exists() || p.layout.find(ch.current.path) == nil {
		return !ch.current.exists(), nil
	}
	return ch.current.expected().isAt(p.root, ch.current.path)
}

func (s side) expected() contents { return contents{s.mode(), s.size(), s.sum} }

// steps orders the work so that each name is free when it is needed.
func (p *plan) steps() (steps []step, _ error) {
	for i, ch := range p.pending {
		if ch.Op == Removed || ch.Op == Renamed {
			steps = append(steps, step{Do: takeOut, Path: ch.old.path, Slot: oldSlot(i), Holds: ch.old.expected()})
		}
	}
	for _, dir := range p.layout.removedDirs {
		info, err := p.root.Lstat(dir)
		if err != nil {
			return nil, &FileError{dir, fileops.Cause(err)}
		}
		steps = append(steps, step{Do: removeDir, Path: dir, Holds: contents{Mode: info.Mode()}, Owner: ownerOf(info)})
	}
	top, err := p.root.Stat(".")
	if err != nil {
		return nil, err
	}
	for _, dir := range p.layout.madeDirs {
		steps = append(steps, step{Do: makeDir, Path: dir, Owner: ownerOf(top)})
	}
	for i, ch := range p.pending {
		if ch.Op == Modified {
			steps = append(steps, step{Do: takeOut, Path: ch.old.path, Slot: oldSlot(i), Holds: ch.old.expected()})
		}
		if ch.current.exists() {
			steps = append(steps, step{Do: putIn, Path: ch.current.path, Slot: newSlot(i), Holds: ch.current.expected()})
		}
	}
	return steps, nil
}

func oldSlot(i int) string { return fmt.Sprint("old-", i) }
func newSlot(i int) string { return fmt.Sprint("new-", i) }

func (p *plan) carryOut(ctx context.Context) error {
	steps, err := p.steps()
	if err != nil {
		return err
	}
	j := &journal{file: p.layout.workspace.journalFile(), root: p.root, Stage: stagePrefix + rand.Text()}
	return j.run(ctx, steps, func() error {
		for i, ch := range p.pending {
			if !ch.current.exists() {
				continue
			}
			if err := p.stage(ctx, ch, j.Stage+"/"+newSlot(i)); err != nil {
				return &FileError{ch.Path, fileops.Cause(err)}
			}
		}
		if len(p.pending) > syncEach {
			return hostfs.SyncTree(p.root.Name())
		}
		return nil
	})
}

// syncEach is the most files that are quicker to sync one by one than with their filesystem.
const syncEach = 200

// stage writes a new file. It gets the owner and permissions of the one that it replaces.
func (p *plan) stage(ctx context.Context, ch *change, slot string) error {
	model, err := p.root.Lstat(cmp.Or(ch.old.path, "."))
	if err != nil {
		return err
	}
	if ch.current.isLink() {
		err = p.root.Symlink(ch.current.node.Target, slot)
	} else {
		err = p.stageFile(ctx, ch, slot, model)
	}
	if err != nil {
		return err
	}
	checkpoint()
	return ownerOf(model).give(p.root, slot)
}

func (p *plan) stageFile(ctx context.Context, ch *change, slot string, model fs.FileInfo) error {
	file, err := p.root.OpenFile(slot, os.O_WRONLY|os.O_CREATE|os.O_EXCL, ch.Mode|0o666)
	if err != nil {
		return err
	}
	err = ch.current.copy(ctx, p.forest, file)
	if err == nil && model.Mode().IsRegular() {
		err = file.Chmod(permissionsAfter(model.Mode().Perm(), ch))
	}
	if err == nil && len(p.pending) <= syncEach {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}

func permissionsAfter(old fs.FileMode, ch *change) fs.FileMode {
	switch {
	case ch.Mode == ch.OldMode:
		return old
	case ch.Mode&0o100 != 0:
		return old | 0o100 | old&0o044>>2 // whoever may read it may run it
	}
	return old &^ 0o111
}
