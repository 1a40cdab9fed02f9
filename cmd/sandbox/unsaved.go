package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
)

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
		RunE: managing(func(ctx context.Context, m *sandbox.Manager, _ []string) error {
			list, err := m.Unsaved(ctx)
			return errors.Join(err, printList(list, asJSON, "ID\tOF\tSINCE\tSIZE\tREASON", func(r sandbox.Remains) []string {
				size := fmt.Sprintf("%.1f MiB", mebibytes(r.Size))
				reason, _, _ := strings.Cut(r.Reason, "\n")
				return []string{r.ID, describeNames(r.Name, r.Volumes), localTime(r.Since), size, reason}
			}))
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
		RunE: managing(func(ctx context.Context, m *sandbox.Manager, args []string) error {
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
		RunE: managing(func(ctx context.Context, m *sandbox.Manager, ids []string) (err error) {
			for _, id := range ids {
				err = errors.Join(err, m.RemoveUnsaved(ctx, id))
			}
			return err
		}),
	}
}

// findRemains prefers an id to a sandbox's name, and that to a volume's.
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

// savedRemains is for completion, and only reads the state directory.
func savedRemains() (ids []string) {
	root, err := state.Default()
	if err != nil {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Join(root, "unsaved")) // then there are none
	for _, entry := range entries {
		if entry.IsDir() && catalog.CheckName(entry.Name()) == nil {
			ids = append(ids, entry.Name())
		}
	}
	return ids
}
