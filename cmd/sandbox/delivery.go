package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/workspace"
)

// deliveryFlags say how a workspace's changes are delivered: as a patch, as commits, or in the checkout.
type deliveryFlags struct {
	patch, commits string
	apply          bool
	review         workspace.Review
}

func (f *deliveryFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.patch, "patch", "", "write the workspace's changes to `FILE`, for git apply")
	flags.StringVar(&f.commits, "commits", "", "write them to `FILE` as the guest's commits, for git am")
	flags.BoolVar(&f.apply, "apply", false, "make those changes in the checkout, if the command succeeds")
	flags.StringArrayVar(&f.review.Approve, "approve", nil, "let `PATH` out, although it needs approval")
	flags.StringArrayVar(&f.review.Skip, "skip", nil, "leave the changes to `PATH` behind")
}

// wantsChanges reports whether the user has asked for the changes in any way.
func (f *deliveryFlags) wantsChanges() bool { return f.patch != "" || f.commits != "" || f.apply }

// checkOutputs fails if a file that the flags name could not be written.
func (f *deliveryFlags) checkOutputs() error {
	if f.commits != "" && f.commits == f.patch {
		return errors.New("--patch and --commits need a file each")
	}
	return errors.Join(checkOutput("--patch", f.patch), checkOutput("--commits", f.commits))
}

var errNotApplied = errors.New("nothing is applied, since the command failed")

// deliver writes the files, and applies the changes if mayApply is set. Otherwise --apply gives errNotApplied.
func (f *deliveryFlags) deliver(ctx context.Context, changes *workspace.Changes, mayApply bool) error {
	if f.patch != "" {
		err := writeOutput(f.patch, func(w io.Writer) error { return changes.WritePatch(ctx, w, f.review) })
		if err != nil {
			removeErr := f.removeOlderPatch()
			return errors.Join(err, removeErr)
		}
	}
	if f.commits != "" {
		err := writeOutput(f.commits, func(w io.Writer) error { return changes.WriteCommits(ctx, w, f.review) })
		if err != nil {
			return errors.Join(err, removeOlderOutput(f.commits))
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

// writeInterimPatch keeps the file of --patch current while the work goes on, in case this program is killed. The file
// lacks what cannot leave. A pipe or a device gets only the last patch.
func (f *deliveryFlags) writeInterimPatch(ctx context.Context, changes *workspace.Changes) {
	if info, err := os.Stat(f.patch); f.patch == "" || err == nil && !info.Mode().IsRegular() {
		return
	}
	review := workspace.Review{Approve: f.review.Approve, Skip: slices.Clone(f.review.Skip)}
	for _, file := range changes.Files() {
		if file.Refused != nil || file.NeedsApproval && !slices.Contains(review.Approve, file.Path) {
			review.Skip = append(review.Skip, file.Path)
		}
	}
	if err := writeOutput(f.patch, func(w io.Writer) error { return changes.WritePatch(ctx, w, review) }); err != nil {
		tell("%s is not up to date: %s", f.patch, forUser(err.Error()))
	}
}

// removeOlderPatch removes the files of --patch and --commits after a failure, so that an earlier run's are not
// taken for this run's.
func (f *deliveryFlags) removeOlderPatch() error {
	return errors.Join(removeOlderOutput(f.patch), removeOlderOutput(f.commits))
}

func removeOlderOutput(path string) error {
	if path == "" || path == "-" {
		return nil
	}
	if err := removeIfRegular(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s is not this sandbox's patch, and cannot be removed: %w", path, err)
	}
	return nil
}

// removeIfRegular removes the file at path, unless it is a link, a device or a directory.
func removeIfRegular(path string) error {
	info, err := os.Lstat(path)
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return nil
	}
	return os.Remove(path)
}

// failWithoutPatch removes any older patch, and returns err. It is for a sandbox that was never ready for work.
func (f *deliveryFlags) failWithoutPatch(err error) error {
	_ = tellFailure(f.removeOlderPatch()) // not joined to err, which may be only an exitStatus
	return err
}

// withReviewAdvice adds to err the flags that would get past the refusal of some files.
func withReviewAdvice(err error) error {
	if errors.Is(err, workspace.ErrNeedsApproval) {
		err = fmt.Errorf("%w\n--approve PATH lets out a file that you have read", err)
	}
	if _, isAboutFiles := errors.AsType[*workspace.Error](err); isAboutFiles {
		err = fmt.Errorf("%w\n--skip PATH leaves one behind", err)
	}
	return err
}

// A delivery is what became of a workspace's changes at the end of its sandbox.
type delivery struct {
	// changes is nil if the changes could not be read.
	changes     *workspace.Changes
	isDelivered bool
	// err is why the changes were refused, or could not be written.
	err error
}

// deliverAtEnd delivers the changes of a sandbox that is running or dead. If it cannot deliver them, it makes
// the sandbox's Close keep the workspace.
func (f *deliveryFlags) deliverAtEnd(ctx context.Context, sb sandbox.Sandbox, mayApply bool) delivery {
	if !f.wantsChanges() {
		return delivery{}
	}
	out := f.tryDeliver(ctx, sb, mayApply)
	if out.changes != nil && (errors.Is(out.err, sandbox.ErrDead) || errors.Is(out.err, sandbox.ErrNotRecorded)) {
		out = f.tryDeliver(ctx, sb, mayApply) // the sandbox ended meanwhile, so use its last save
	}
	if out.err == nil {
		out.isDelivered = true
		if len(f.review.Skip) == 0 {
			_ = out.changes.Discard(ctx) // if this fails, later changes displace these
		}
		return out
	}
	if errors.Is(out.err, errNotApplied) {
		tell("%v", out.err)
		out.err = nil
	}
	out.err = withReviewAdvice(out.err)
	err := sb.Keep(ctx, sandbox.KeepOptions{AtClose: true})
	if err != nil && sb.Err() == nil { // a dead sandbox's workspace is kept already
		out.err = errors.Join(out.err, fmt.Errorf("keep the workspace: %w", err))
	}
	return out
}

// tryDeliver makes one attempt to read and deliver the changes.
func (f *deliveryFlags) tryDeliver(ctx context.Context, sb sandbox.Sandbox, mayApply bool) delivery {
	changes, secretErr := sb.Changes(ctx)
	if changes == nil {
		removeErr := f.removeOlderPatch()
		return delivery{err: errors.Join(secretErr, removeErr)}
	}
	err := f.deliver(ctx, changes, mayApply)
	if errors.Is(err, workspace.ErrWithheld) { // a file with a secret matters only if --skip did not leave it behind
		err = errors.Join(secretErr, err)
	}
	return delivery{changes: changes, err: err}
}

// tellWhereWorkIs says how to get what was not delivered, once the sandbox has been closed.
// A name that the sandbox got only in order to keep its files is removed if they were delivered.
func (f *deliveryFlags) tellWhereWorkIs(
	ctx context.Context, m *sandbox.Manager, sb sandbox.Sandbox, out delivery,
) error {
	info := sb.Info()
	wasKept := info.Labels[sandbox.KeptLabel] != "" && strings.HasPrefix(info.Name, "kept-")
	_, noWorkspace := sb.Workspace(ctx)
	switch {
	case out.isDelivered && wasKept:
		return m.Remove(ctx, info.Name)
	case out.isDelivered, info.Name == "", !f.wantsChanges() && !wasKept:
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
