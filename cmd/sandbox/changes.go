package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/workspace"
)

// changesCommand returns `sandbox changes`.
func changesCommand() *cobra.Command {
	var f deliveryFlags
	cmd := &cobra.Command{
		Use: "changes NAME", Short: "Get the changes to a saved sandbox's workspace", Args: cobra.ExactArgs(1),
		Long: "Print the changes to the workspace of a sandbox that is not running, as a patch for git apply.\n" +
			"A terminal gets a list of the files instead. Nothing is started, and the sandbox's files stay as they are.",
		Example: "  sandbox changes dev | git apply\n  sandbox changes dev --apply --skip notes.txt",
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			context.AfterFunc(ctx, giveUpOnSlowReaders)
			return f.deliverSaved(ctx, m, args[0])
		}),
	}
	cmd.Flags().SortFlags = false
	f.register(cmd.Flags())
	cmd.Flags().Lookup("apply").Usage = "make those changes in the checkout"
	return cmd
}

// deliverSaved prints, writes or applies the changes in the last save of the named sandbox.
func (f *deliveryFlags) deliverSaved(ctx context.Context, m *sandbox.Manager, name string) error {
	if err := f.checkOutputs(); err != nil {
		return err
	}
	changes, err := m.Changes(ctx, name)
	if err != nil {
		removeErr := f.removeOlderPatch()
		return errors.Join(err, removeErr)
	}
	defer changes.Discard(context.WithoutCancel(ctx)) //nolint:errcheck // if this fails, later changes displace these
	listed, err := m.List(ctx, nil)
	if i := slices.IndexFunc(listed, func(l sandbox.Listing) bool { return l.Name == name }); i >= 0 {
		tellLosses(listed[i].Losses)
	} else if err != nil {
		return err
	}
	switch {
	case f.wantsChanges():
		err = f.deliver(ctx, changes, true)
	case isTerminal(os.Stdout) && isTerminal(os.Stdin):
		err = f.reviewEach(ctx, changes)
	case isTerminal(os.Stdout):
		listChanges(changes)
	default:
		err = changes.WritePatch(ctx, standardOutput, f.review)
	}
	return withReviewAdvice(err)
}

// listChanges prints the names of the changed files. A terminal gets those in place of a patch, since the
// contents of the guest's files could act on the terminal.
func listChanges(changes *workspace.Changes) {
	for _, f := range changes.Files() {
		line := fmt.Sprintf("%-8s %s", f.Op, f.Path)
		if f.Refused != nil {
			line += ": " + forUser(f.Refused.Error())
		} else if f.NeedsApproval {
			line += ": needs approval"
		}
		fmt.Fprintln(standardOutput, printable.Line(line))
	}
	tell("%d files changed; --patch FILE writes them for git apply, and --apply makes them in the checkout",
		len(changes.Files()))
}
