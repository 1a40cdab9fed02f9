package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/printable"
	"github.com/sandbox/sandbox/workspace"
)

const maxLeftOutShown = 10

// workspaceFlags bring a checkout in, and its changes out.
type workspaceFlags struct {
	dir, patch string
	apply      bool
	options    workspace.Options
	review     workspace.Review
}

func (f *workspaceFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.dir, "workspace", "", "work on a copy of `DIR`, at /workspace")
	flags.StringArrayVar(&f.options.LeaveOut, "leave-out", nil, "keep what matches `PATTERN`, as in .gitignore, out of the copy")
	flags.StringArrayVar(&f.options.Keep, "keep", nil, "copy what matches `PATTERN`, even if it is ignored or looks like a credential")
	flags.BoolVar(&f.options.History, "history", false, "copy the repository's commits too, with any old keys in them")
	flags.StringVar(&f.patch, "patch", "", "write the workspace's changes to `FILE`, for git apply")
	flags.BoolVar(&f.apply, "apply", false, "make those changes in the checkout, if the command succeeds")
	flags.StringArrayVar(&f.review.Approve, "approve", nil, "let `PATH` out, although it needs approval")
	flags.StringArrayVar(&f.review.Skip, "skip", nil, "leave the changes to `PATH` behind")
}

func (f *workspaceFlags) takesOut() bool { return f.patch != "" || f.apply }

func (f *workspaceFlags) addTo(spec *sandbox.Spec) (err error) {
	switch {
	case f.dir == "" && (f.options.History || len(f.options.Keep)+len(f.options.LeaveOut) > 0):
		return errors.New("--leave-out, --keep and --history need --workspace")
	case !f.takesOut() && len(f.review.Approve)+len(f.review.Skip) > 0:
		return errors.New("--approve and --skip need --patch or --apply")
	case f.dir == "":
		return checkOutput("--patch", f.patch)
	}
	if f.dir, err = hostfs.Resolve(f.dir); err != nil {
		return fmt.Errorf("--workspace: %w", err)
	}
	spec.Dir = cmp.Or(spec.Dir, sandbox.WorkspaceDir)
	return checkOutput("--patch", f.patch)
}

// mount leaves a resumed sandbox with the copy that it has.
func (f *workspaceFlags) mount(ctx context.Context, sb sandbox.Sandbox) error {
	if f.dir == "" && !f.takesOut() {
		return nil
	}
	had, err := sb.Workspace(ctx)
	switch {
	case err == nil && f.dir != "" && had.Dir() != f.dir:
		return fmt.Errorf("--workspace: the sandbox has a copy of %s already", had.Dir())
	case !errors.Is(err, sandbox.ErrNotFound):
		return err
	case f.dir == "":
		return fmt.Errorf("--patch and --apply need --workspace: %w", err)
	}
	copied, err := sb.MountWorkspace(ctx, f.dir, f.options)
	if err == nil {
		showLeftOut(copied.LeftOut())
	}
	return err
}

// showLeftOut passes over what the user has asked for, in flags or in .gitignore.
func showLeftOut(all []workspace.LeftOut) {
	all = slices.DeleteFunc(all, func(l workspace.LeftOut) bool {
		return l.Reason == workspace.Ignored || l.Reason == workspace.Requested
	})
	for i, l := range all {
		if i == maxLeftOutShown {
			fmt.Fprintf(os.Stderr, "sandbox: left out %d more\n", len(all)-i)
			break
		}
		fmt.Fprintf(os.Stderr, "sandbox: left out %s: %s\n", printable.Line(l.Path), l.Reason)
	}
}

func (f *workspaceFlags) takeOut(ctx context.Context, sb sandbox.Sandbox, result sandbox.Result) error {
	if !f.takesOut() {
		return nil
	}
	changes, err := sb.Changes(ctx)
	if err != nil {
		return err
	}
	kept := fmt.Sprintf("the work is kept; to go on with it, use --mount %.12s:%s", changes.Snapshot(), sandbox.WorkspaceDir)
	if f.patch != "" {
		err = writeOutput(f.patch, func(w io.Writer) error { return changes.WritePatch(ctx, w, f.review) })
	}
	switch {
	case err != nil, !f.apply:
	case result.ExitCode != 0 && len(changes.Files()) > 0:
		fmt.Fprintf(os.Stderr, "sandbox: nothing is applied, since the command failed\nsandbox: %s\n", kept)
	default:
		err = changes.Apply(ctx, f.review)
	}
	if err == nil {
		return nil
	}
	advice := []string{kept}
	if errors.Is(err, workspace.ErrNeedsApproval) {
		advice = append(advice, "--approve PATH lets out a file that you have read")
	}
	if _, isAboutFiles := errors.AsType[*workspace.Error](err); isAboutFiles {
		advice = append(advice, "--skip PATH leaves one behind")
	}
	return fmt.Errorf("%w\n%s", err, strings.Join(advice, "\n"))
}
