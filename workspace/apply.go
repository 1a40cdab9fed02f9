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

// Apply makes the changes in the checkout: all that are not skipped, or none. If any file is refused, lacks
// approval, or has changed on the host meanwhile, Apply returns an [*Error]. A file that already is as the
// guest left it is no conflict. If the process dies midway, the next Capture, Open or Apply with this store
// undoes the changes.
func (c *Changes) Apply(ctx context.Context, r Review) error {
	return c.done(actionApply, c.apply(ctx, r))
}

// apply plans twice: once to tell the gate of each file's problem, and again, under the lock, to make the changes.
func (c *Changes) apply(ctx context.Context, r Review) error {
	changes, err := c.unskipped(r)
	if err != nil {
		return err
	}
	var first plan
	err = c.withPlan(ctx, changes, func(p plan) error {
		first = p
		return nil
	})
	if err != nil {
		return err
	}
	if err := c.decide(ctx, actionApply, r, changes, first.problems); err != nil {
		return err
	}
	// The checkout may have changed while the gate waited.
	err = c.withPlan(ctx, changes, func(p plan) error {
		var stopped Error
		for _, ch := range changes {
			stopped.add(ch.Path, p.problems[ch])
		}
		if len(stopped.Files) > 0 || len(p.pending) == 0 {
			return stopped.orNil()
		}
		return p.execute(ctx)
	})
	if err != nil || len(changes) == 0 || c.gate.Applied == nil {
		return err
	}
	ctx = context.WithoutCancel(ctx)
	next, err := c.rebased(ctx, changes, c.workspace.record)
	if err != nil {
		return fmt.Errorf("the changes are applied, but later ones cannot count from there: %w", err)
	}
	c.gate.Applied(ctx, next)
	return nil
}

// A plan is what applying changes to the checkout would take now.
type plan struct {
	root   *os.Root
	forest merkle.Forest
	layout *layout
	// problems holds the refusal or conflict of each change that has one.
	problems map[*change]error
	// pending lists the changes that are not refused and that the checkout does not have yet.
	pending []*change
}

// withPlan makes a plan and calls use, with the checkout locked throughout.
func (c *Changes) withPlan(ctx context.Context, changes []*change, use func(plan) error) error {
	return c.workspace.withCheckoutLock(ctx, func() error {
		root, err := hostfs.OpenRoot(c.workspace.record.Dir)
		if err != nil {
			return fmt.Errorf("open the checkout %s: %w", c.workspace.record.Dir, fileops.Cause(err))
		}
		defer root.Close()
		return c.withForest(ctx, func(forest merkle.Forest) (err error) {
			p := plan{root: root, forest: forest, layout: c.hostLayout()}
			if p.problems, err = c.refusals(ctx, forest, changes); err != nil {
				return err
			}
			if err := p.findConflicts(ctx, changes); err != nil {
				return err
			}
			return use(p)
		})
	})
}

// findConflicts fills p.pending, and adds a problem for each change that does not fit the checkout as it is now.
func (p *plan) findConflicts(ctx context.Context, changes []*change) error {
	for _, ch := range changes {
		if err := ctx.Err(); err != nil {
			return err
		}
		if p.problems[ch] != nil {
			continue
		}
		switch applied, err := p.isApplied(ch); {
		case err != nil:
			return &FileError{ch.Path, fileops.Cause(err)}
		case applied:
			continue
		}
		p.pending = append(p.pending, ch)
		if !ch.old.exists() {
			continue
		}
		same, err := ch.old.expected().isAt(p.root, ch.old.path)
		if err != nil {
			return &FileError{ch.Path, fileops.Cause(err)}
		}
		if !same {
			p.problems[ch] = ErrConflict
		}
	}
	err := p.layout.try(ctx, p.pending)
	for ch, problem := range p.layout.problems {
		p.problems[ch] = cmp.Or(p.problems[ch], problem)
	}
	for ch, problem := range p.problems {
		if ch.Op == Renamed && errors.Is(problem, ErrConflict) {
			p.problems[ch] = fmt.Errorf("%w, here or as %.256q", problem, ch.OldPath)
		}
	}
	return err
}

// isApplied reports whether the checkout already is as ch would leave it.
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

// expected returns the contents by which the file of s is recognized in the checkout.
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

// oldSlot and newSlot name the files in the stage for the old and new side of p.pending[i].
func oldSlot(i int) string { return fmt.Sprint("old-", i) }
func newSlot(i int) string { return fmt.Sprint("new-", i) }

// execute writes the new files to the stage, and then takes the plan's steps under a journal.
func (p *plan) execute(ctx context.Context) error {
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

// syncEach is the most files that are quicker to sync one by one than by syncing their whole filesystem.
const syncEach = 200

// stage writes the new file or link of ch to slot, with the owner and permissions of the file that it replaces.
// An added file gets the checkout's owner.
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
	return ownerOf(model).chown(p.root, slot)
}

// stageFile is the part of stage that writes a regular file. model describes the file that is replaced.
func (p *plan) stageFile(ctx context.Context, ch *change, slot string, model fs.FileInfo) error {
	file, err := p.root.OpenFile(slot, os.O_WRONLY|os.O_CREATE|os.O_EXCL, ch.Mode|0o666)
	if err != nil {
		return err
	}
	writeErr := p.fillStaged(ctx, ch, file, model)
	closeErr := file.Close()
	return errors.Join(writeErr, closeErr)
}

// fillStaged gives a staged file its contents and permissions. It syncs the file unless execute syncs them all.
func (p *plan) fillStaged(ctx context.Context, ch *change, file *os.File, model fs.FileInfo) error {
	if err := ch.current.copy(ctx, p.forest, file); err != nil {
		return err
	}
	if model.Mode().IsRegular() {
		if err := file.Chmod(permissionsAfter(model.Mode().Perm(), ch)); err != nil {
			return err
		}
	}
	if len(p.pending) > syncEach {
		return nil
	}
	return file.Sync()
}

// permissionsAfter returns the host's old permissions, with only the execute bits changed as ch asks.
func permissionsAfter(old fs.FileMode, ch *change) fs.FileMode {
	switch {
	case ch.Mode == ch.OldMode:
		return old
	case ch.Mode&0o100 != 0:
		return old | 0o100 | old&0o044>>2 // whoever may read it may run it
	}
	return old &^ 0o111
}
