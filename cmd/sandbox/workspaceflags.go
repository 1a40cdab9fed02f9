package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/workspace"
)

// maxLeftOutShown bounds the files that are named as left out of a workspace.
const maxLeftOutShown = 10

// workspaceFlags copy a checkout into the sandbox, and deliver the changes to it.
type workspaceFlags struct {
	deliveryFlags
	dir     string
	options workspace.Options
}

func (f *workspaceFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.dir, "workspace", "", "work on a copy of `DIR`, at /workspace")
	flags.StringArrayVar(&f.options.LeaveOut, "leave-out", nil,
		"keep what matches `PATTERN`, as in .gitignore, out of the copy")
	flags.StringArrayVar(&f.options.Keep, "keep", nil,
		"copy what matches `PATTERN`, even if it is ignored or looks like a credential")
	flags.BoolVar(&f.options.History, "history", false, "copy the repository's commits too, with any old keys in them")
	f.deliveryFlags.register(flags)
}

// addTo checks the flags, resolves the checkout's path, and makes the workspace the default working directory.
func (f *workspaceFlags) addTo(spec *sandbox.Spec) (err error) {
	switch {
	case f.dir == "" && (f.options.History || len(f.options.Keep)+len(f.options.LeaveOut) > 0):
		return errors.New("--leave-out, --keep and --history need --workspace")
	case !f.wantsChanges() && len(f.review.Approve)+len(f.review.Skip) > 0:
		return errors.New("--approve and --skip need --patch, --commits or --apply")
	case f.dir == "":
		return f.checkOutputs()
	}
	if f.dir, err = hostfs.Resolve(f.dir); err != nil {
		return fmt.Errorf("--workspace: %w", err)
	}
	spec.Dir = cmp.Or(spec.Dir, sandbox.WorkspaceDir)
	return f.checkOutputs()
}

// mount copies the checkout into sb. A copy that sb has must fit the flags. It takes in what is new, or starts a task
// if isPrepared is set.
func (f *workspaceFlags) mount(ctx context.Context, sb sandbox.Sandbox, isPrepared bool) error {
	if f.dir == "" && !f.wantsChanges() {
		return nil
	}
	had, err := sb.Workspace(ctx)
	isMissing := errors.Is(err, sandbox.ErrNotFound)
	switch {
	case isMissing && f.dir == "":
		return fmt.Errorf("--patch, --commits and --apply need --workspace: %w", err)
	case err != nil && !isMissing, f.dir == "":
		return err
	case !isMissing && !had.Obeys(f.options):
		return errors.New("--leave-out, --keep and --history: the sandbox has its copy already, " +
			"made with other rules; give the same ones or none, or use a new sandbox")
	}
	var copied *workspace.Workspace
	switch {
	case isMissing:
		copied, err = sb.MountWorkspace(ctx, f.dir, f.options)
	case isPrepared:
		tell("this is a new task, and the snapshot's changes are its set-up; to go on with them, drop --workspace")
		copied, err = sb.MountWorkspace(ctx, f.dir, had.Options())
	case had.Dir() != f.dir:
		return fmt.Errorf("--workspace: the sandbox has a copy of %s already", had.Dir())
	default:
		copied, err = sb.UpdateWorkspace(ctx)
	}
	if err != nil {
		return err
	}
	leftOut := copied.LeftOut()
	if !isMissing {
		leftOut = withoutKnown(leftOut, had.LeftOut())
	}
	showLeftOut(leftOut)
	for _, name := range copied.Conflicts() {
		tell("conflict: %s has changed both here and in the sandbox, which keeps its own", printable.Line(name))
	}
	return nil
}

// withoutKnown drops from all what an earlier run has told of.
func withoutKnown(all, known []workspace.LeftOut) []workspace.LeftOut {
	isKnown := map[workspace.LeftOut]bool{}
	for _, l := range known {
		isKnown[l] = true
	}
	return slices.DeleteFunc(all, func(l workspace.LeftOut) bool { return isKnown[l] })
}

// showLeftOut names the files that were left out of the copy, except where a flag or .gitignore asked for that.
func showLeftOut(all []workspace.LeftOut) {
	all = slices.DeleteFunc(all, func(l workspace.LeftOut) bool {
		return l.Reason == workspace.Ignored || l.Reason == workspace.Requested
	})
	for i, l := range all {
		if i == maxLeftOutShown {
			tell("left out %d more", len(all)-i)
			break
		}
		tell("left out %s: %s", printable.Line(l.Path), l.Reason)
	}
}
