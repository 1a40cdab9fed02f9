package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/workspace"
)

// deliveryFlags say where a workspace's changes go.
type deliveryFlags struct {
	patch  string
	apply  bool
	review workspace.Review
}

func (f *deliveryFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.patch, "patch", "", "write the workspace's changes to `FILE`, for git apply")
	flags.BoolVar(&f.apply, "apply", false, "make those changes in the checkout, if the command succeeds")
	flags.StringArrayVar(&f.review.Approve, "approve", nil, "let `PATH` out, although it needs approval")
	flags.StringArrayVar(&f.review.Skip, "skip", nil, "leave the changes to `PATH` behind")
}

func (f *deliveryFlags) takesOut() bool { return f.patch != "" || f.apply }

var errNotApplied = errors.New("nothing is applied, since the command failed")

// deliver writes the patch, and applies the changes if mayApply is set. Otherwise --apply gives errNotApplied.
func (f *deliveryFlags) deliver(ctx context.Context, changes *workspace.Changes, mayApply bool) error {
	if f.patch != "" {
		err := writeOutput(f.patch, func(w io.Writer) error { return changes.WritePatch(ctx, w, f.review) })
		if err != nil {
			return errors.Join(err, f.removeOlderPatch())
		}
	}
	switch {
	case !f.apply, len(changes.Files()) == 0:
		return nil
	case !mayApply:
		return errNotApplied
	}
	return changes.Apply(ctx, f.review)
}

// removeOlderPatch keeps an earlier run's patch from being taken for the one that could not be written.
func (f *deliveryFlags) removeOlderPatch() error {
	if f.patch == "" || f.patch == "-" {
		return nil
	}
	info, err := os.Lstat(f.patch)
	if err == nil && info.Mode().IsRegular() {
		err = os.Remove(f.patch)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s is not this sandbox's patch, and cannot be removed: %w", f.patch, err)
	}
	return nil
}

// withoutPatch returns the error of a sandbox that was never ready for work, and leaves no older patch.
func (f *deliveryFlags) withoutPatch(err error) error {
	tellFailure(f.removeOlderPatch()) // and not joined to err, which may be only a status
	return err
}

// withReviewAdvice adds the flags that would let refused changes out.
func withReviewAdvice(err error) error {
	if errors.Is(err, workspace.ErrNeedsApproval) {
		err = fmt.Errorf("%w\n--approve PATH lets out a file that you have read", err)
	}
	if _, isAboutFiles := errors.AsType[*workspace.Error](err); isAboutFiles {
		err = fmt.Errorf("%w\n--skip PATH leaves one behind", err)
	}
	return err
}

// A takenOut is what became of a workspace's changes at the end of its sandbox.
type takenOut struct {
	// changes is nil if they could not be taken.
	changes     *workspace.Changes
	isDelivered bool
	// err is why they were refused, or could not be written.
	err error
}

// takeOut delivers a sandbox's changes, whether that is running or dead. What it cannot deliver, Close will keep.
func (f *deliveryFlags) takeOut(ctx context.Context, sb sandbox.Sandbox, mayApply bool) takenOut {
	if !f.takesOut() {
		return takenOut{}
	}
	out := f.tryTakeOut(ctx, sb, mayApply)
	if out.changes != nil && (errors.Is(out.err, sandbox.ErrDead) || errors.Is(out.err, sandbox.ErrNotRecorded)) {
		out = f.tryTakeOut(ctx, sb, mayApply) // it ended meanwhile, so these come from its last save
	}
	if out.isDelivered = out.err == nil; out.isDelivered {
		if len(f.review.Skip) == 0 {
			_ = out.changes.Discard(ctx) // then later ones push it out
		}
		return out
	}
	if errors.Is(out.err, errNotApplied) {
		tell("%v", out.err)
		out.err = nil
	}
	out.err = withReviewAdvice(out.err)
	if err := sb.Keep(ctx, sandbox.KeepOptions{AtClose: true}); err != nil && sb.Err() == nil { // a dead one is kept already
		out.err = errors.Join(out.err, fmt.Errorf("keep the workspace: %w", err))
	}
	return out
}

func (f *deliveryFlags) tryTakeOut(ctx context.Context, sb sandbox.Sandbox, mayApply bool) takenOut {
	changes, secretErr := sb.Changes(ctx)
	if changes == nil {
		return takenOut{err: errors.Join(secretErr, f.removeOlderPatch())}
	}
	err := f.deliver(ctx, changes, mayApply)
	if errors.Is(err, workspace.ErrWithheld) { // which --skip avoids
		err = errors.Join(secretErr, err)
	}
	return takenOut{changes: changes, err: err}
}

// tellWhereWorkIs says how to get what was not delivered, once the sandbox has been closed.
// A name that the sandbox got only in order to keep its files is removed if they were delivered.
func (f *deliveryFlags) tellWhereWorkIs(ctx context.Context, m *sandbox.Manager, sb sandbox.Sandbox, out takenOut) error {
	info := sb.Info()
	wasKept := info.Labels[sandbox.KeptLabel] != "" && strings.HasPrefix(info.Name, "kept-")
	_, noWorkspace := sb.Workspace(ctx)
	switch {
	case out.isDelivered && wasKept:
		return m.Remove(ctx, info.Name)
	case out.isDelivered, info.Name == "", !f.takesOut() && !wasKept:
		return nil
	case errors.Is(noWorkspace, sandbox.ErrNotFound):
		tell("the files are kept; to go on with them, use --name %s", info.Name)
		return nil
	}
	goOn := "--name " + info.Name
	if out.changes != nil {
		goOn += fmt.Sprintf(" or --mount %.12s:%s", out.changes.Snapshot(), sandbox.WorkspaceDir)
	}
	tell("the work is kept; to get it, run: sandbox changes %s\nto go on with it, use %s", info.Name, goOn)
	return nil
}
