package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/snapshot"
)

// snapshotCommand returns `sandbox snapshot`.
func snapshotCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "snapshot", Short: "Take, compare and move snapshots", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(createCommand(), listSnapshotsCommand(), diffCommand(), scanCommand(),
		removeSnapshotsCommand(),
		eachSnapshot("pin", "Keep snapshots past their retention", (*snapshot.Store).Pin),
		eachSnapshot("unpin", "Let snapshots expire again", (*snapshot.Store).Unpin))
	cmd.AddCommand(transferCommands()...)
	return cmd
}

func removeSnapshotsCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rm SNAPSHOT...", Short: "Delete snapshots", Args: cobra.MinimumNArgs(1),
		Long: "Delete snapshots. With $SANDBOX_SHARE_NAMES, they go from the bucket too.",
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, ids []string) error {
			return forEach(ids, func(id string) error { return m.RemoveSnapshot(ctx, snapshot.ID(id)) })
		}),
	}
}

// eachSnapshot returns a command that calls act on each snapshot in its arguments.
func eachSnapshot(name, short string, act func(*snapshot.Store, context.Context, snapshot.ID) error) *cobra.Command {
	return &cobra.Command{
		Use: name + " SNAPSHOT...", Short: short, Args: cobra.MinimumNArgs(1),
		RunE: withStore(func(ctx context.Context, store *snapshot.Store, ids []string) error {
			return forEach(ids, func(id string) error { return act(store, ctx, snapshot.ID(id)) })
		}),
	}
}

// printID prints the id that a call has returned, or returns the call's error.
func printID(id snapshot.ID, err error) error {
	if err != nil {
		return err
	}
	_, err = fmt.Println(id)
	return err
}

func createCommand() *cobra.Command {
	opts := sandbox.SnapshotOptions{Labels: map[string]string{}}
	cmd := &cobra.Command{
		Use: "create NAME", Short: "Take a snapshot of a sandbox, and print its id", Args: cobra.ExactArgs(1),
		Long: "Take a snapshot of a sandbox, and print its id. One that is not running is resumed for that, with no network.",
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			return borrow(ctx, m, args[0], func(sb borrowed) error { return printID(sb.Snapshot(ctx, opts)) })
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&opts.Dir, "dir", "", "take only the directory at `PATH`, to be mounted")
	flags.StringArrayVar(&opts.Exclude, "exclude", nil, "leave out a `PATH` relative to --dir")
	flags.BoolVar(&opts.Memory, "memory", false, "take the running processes too")
	flags.Var(textFlag{labels(opts.Labels)}, "label", "label it with `K=V`")
	return cmd
}

func listSnapshotsCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: "ls", Short: "List snapshots, oldest first", Args: cobra.NoArgs,
		RunE: withStore(func(ctx context.Context, store *snapshot.Store, _ []string) error {
			list, listErr := store.List(ctx)
			printErr := printList(list, asJSON, "ID\tKIND\tCREATED\tFILES\tMiB\tPARENT\tNOTES", snapshotRow)
			return errors.Join(listErr, printErr)
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// notesOf returns the last column of a snapshot's row.
func notesOf(s snapshot.Info) string {
	var notes []string
	if s.Pinned {
		notes = append(notes, "pinned")
	}
	if s.Owner != "" {
		notes = append(notes, "last save of "+s.Owner)
	}
	notes = append(notes, labels(s.Labels).list()...)
	return strings.Join(notes, ", ")
}

func snapshotRow(s snapshot.Info) []string {
	return []string{
		string(s.ID), s.Kind.String(), localTime(s.Created), fmt.Sprint(s.Files),
		fmt.Sprintf("%.1f", mebibytes(s.Size)), fmt.Sprintf("%.12s", s.Parent), notesOf(s),
	}
}

func diffCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: "diff OLD NEW", Short: "List the paths at which two snapshots differ", Args: cobra.ExactArgs(2),
		RunE: withStore(func(ctx context.Context, store *snapshot.Store, ids []string) error {
			changes, err := store.Diff(ctx, snapshot.ID(ids[0]), snapshot.ID(ids[1]))
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(os.Stdout, append([]snapshot.Change{}, changes...))
			}
			for _, change := range changes {
				fmt.Printf("%-8s  %s\n", change.Op, printable.Line(change.Path))
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
