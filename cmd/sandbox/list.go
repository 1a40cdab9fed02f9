package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// listCommand returns `sandbox ls`.
func listCommand() *cobra.Command {
	var asJSON, volumes bool
	wanted := labels{}
	cmd := &cobra.Command{
		Use: "ls", Short: "List running and paused sandboxes, or volumes", Args: cobra.NoArgs,
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, _ []string) error {
			if volumes {
				list, listErr := m.Volumes(ctx)
				printErr := printList(list, asJSON, "NAME\tSAVED\tNOTES", volumeRow)
				return errors.Join(listErr, printErr)
			}
			list, listErr := m.List(ctx, wanted)
			printErr := printList(list, asJSON, sandboxHeading, sandboxRow)
			return errors.Join(listErr, printErr)
		}),
	}
	flags := cmd.Flags()
	flags.Var(textFlag{wanted}, "label", "list only those labelled `K=V`")
	flags.BoolVar(&volumes, "volumes", false, "list volumes instead")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	cmd.MarkFlagsMutuallyExclusive("label", "volumes")
	return cmd
}

func volumeRow(v sandbox.VolumeInfo) []string {
	losses := strings.FieldsFunc(v.Losses, func(r rune) bool { return r == '\n' })
	return []string{v.Name, localTime(v.Saved), strings.Join(lossNotes(losses, v.Unsaved), ", ")}
}

const sandboxHeading = "NAME\tSTATE\tPROVIDER\tIMAGE\tSINCE\tPID\tNOTES"

func sandboxRow(l sandbox.Listing) []string {
	pid := "-"
	if l.PID != 0 {
		pid = fmt.Sprint(l.PID)
	}
	notes := labels(l.Labels).list()
	for _, volume := range l.Volumes {
		notes = append(notes, "volume "+volume)
	}
	notes = append(notes, lossNotes(l.Losses, l.Unsaved)...)
	return []string{
		cmp.Or(l.Name, l.ID), string(l.State), cmp.Or(l.Provider, "-"), l.Image, localTime(l.Since), pid,
		strings.Join(notes, ", "),
	}
}

// lossNotes returns a row's notes about what a save lacks. It gives only the first loss, since a row is one line.
func lossNotes(losses []string, unsavedDir string) (notes []string) {
	if len(losses) > 0 {
		notes = append(notes, forUser(losses[0]))
	}
	if len(losses) > 1 {
		notes = append(notes, fmt.Sprintf("%d more losses in --json", len(losses)-1))
	}
	if unsavedDir != "" {
		notes = append(notes, "unsaved files in "+unsavedDir+" (see `sandbox unsaved`)")
	}
	return notes
}

// describeNames names a sandbox and its volumes, as in "dev and volume data".
func describeNames(name string, volumes []string) string {
	var names []string
	if name != "" {
		names = append(names, name)
	}
	for _, volume := range volumes {
		names = append(names, "volume "+volume)
	}
	return strings.Join(names, " and ")
}
