package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// unsavedCommand returns `sandbox unsaved`.
func unsavedCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "unsaved", Short: "Get files out of sandboxes that could not be saved", Args: cobra.NoArgs,
		Long: "When a save fails or leaves files out, what the engine had written is kept as remains.\n" +
			"The next use of the name or volume tries to save them again, unless it has a newer save.",
		Example: "  sandbox unsaved ls\n  sandbox unsaved cp project ./rescued",
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(listUnsavedCommand(), copyUnsavedCommand(), removeUnsavedCommand())
	return cmd
}

func listUnsavedCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: "ls", Short: "List the remains", Args: cobra.NoArgs,
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, _ []string) error {
			list, listErr := m.Unsaved(ctx)
			printErr := printList(list, asJSON, "ID\tOF\tSINCE\tSIZE\tREASON", func(r sandbox.Remains) []string {
				size := fmt.Sprintf("%.1f MiB", mebibytes(r.Size))
				reason, _, _ := strings.Cut(r.Reason, "\n")
				return []string{r.ID, describeNames(r.Name, r.Volumes), localTime(r.Since), size, forUser(reason)}
			})
			return errors.Join(listErr, printErr)
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func copyUnsavedCommand() *cobra.Command {
	return &cobra.Command{
		Use: "cp REMAINS DIR", Short: "Copy the files that the sandbox made or changed into a new directory",
		Long: "Copy the files that the sandbox made or changed into DIR, at their paths in the guest.\n" +
			"REMAINS is an id, or the name of a sandbox or a volume, which stands for its newest remains.",
		Args: cobra.ExactArgs(2),
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			id, err := findRemains(ctx, m, args[0])
			if err != nil {
				return err
			}
			return m.CopyUnsaved(ctx, id, args[1])
		}),
	}
}

func removeUnsavedCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rm REMAINS...", Short: "Delete remains, by their ids", Args: cobra.MinimumNArgs(1),
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, ids []string) error {
			return forEach(ids, func(id string) error { return m.RemoveUnsaved(ctx, id) })
		}),
	}
}

// findRemains returns the id of the remains that wanted stands for. It takes wanted for an id, or else for
// a sandbox's name, or else for a volume's name. A name stands for its newest remains.
func findRemains(ctx context.Context, m *sandbox.Manager, wanted string) (id string, _ error) {
	list, err := m.Unsaved(ctx)
	if err != nil {
		return "", err
	}
	var ofName, ofVolume string
	for _, r := range list { // oldest first
		switch {
		case r.ID == wanted:
			return r.ID, nil
		case r.Name == wanted:
			ofName = r.ID
		case slices.Contains(r.Volumes, wanted):
			ofVolume = r.ID
		}
	}
	return cmp.Or(ofName, ofVolume, wanted), nil
}
