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

// exitFound is the status of a scan that finds something, as diff(1) has it.
const exitFound = 1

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
		RunE: managing(func(ctx context.Context, m *sandbox.Manager, ids []string) (err error) {
			for _, id := range ids {
				err = errors.Join(err, m.RemoveSnapshot(ctx, snapshot.ID(id)))
			}
			return err
		}),
	}
}

func eachSnapshot(name, short string, act func(*snapshot.Store, context.Context, snapshot.ID) error) *cobra.Command {
	return &cobra.Command{
		Use: name + " SNAPSHOT...", Short: short, Args: cobra.MinimumNArgs(1),
		RunE: storing(func(ctx context.Context, store *snapshot.Store, ids []string) (err error) {
			for _, id := range ids {
				err = errors.Join(err, act(store, ctx, snapshot.ID(id)))
			}
			return err
		}),
	}
}

func printID(id snapshot.ID, err error) error {
	if err == nil {
		_, err = fmt.Println(id)
	}
	return err
}

func createCommand() *cobra.Command {
	opts := sandbox.SnapshotOptions{Labels: map[string]string{}}
	cmd := &cobra.Command{
		Use: "create NAME", Short: "Take a snapshot of a saved sandbox, and print its id", Args: cobra.ExactArgs(1),
		Long: "Take a snapshot of a saved sandbox, and print its id. The sandbox is resumed for that, with no network.",
		RunE: managing(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			sb, err := m.Resume(ctx, args[0], sandbox.Spec{})
			if err != nil {
				return err
			}
			return printID(sb.Snapshot(ctx, opts))
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&opts.Dir, "dir", "", "take only the directory at `PATH`, to be mounted")
	flags.StringArrayVar(&opts.Exclude, "exclude", nil, "leave out a `PATH` relative to --dir")
	flags.BoolVar(&opts.Memory, "memory", false, "take the running processes too")
	flags.Var(text{labels(opts.Labels)}, "label", "label it with `K=V`")
	return cmd
}

func listSnapshotsCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: "ls", Short: "List snapshots, oldest first", Args: cobra.NoArgs,
		RunE: storing(func(ctx context.Context, store *snapshot.Store, _ []string) error {
			list, err := store.List(ctx)
			return errors.Join(err, printList(list, asJSON, "ID\tKIND\tCREATED\tFILES\tMiB\tPARENT\tNOTES", func(s snapshot.Info) []string {
				return []string{
					string(s.ID), s.Kind.String(), localTime(s.Created), fmt.Sprint(s.Files), fmt.Sprintf("%.1f", mebibytes(s.Size)),
					fmt.Sprintf("%.12s", s.Parent), notesOf(s),
				}
			}))
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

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

func diffCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: "diff OLD NEW", Short: "List the paths at which two snapshots differ", Args: cobra.ExactArgs(2),
		RunE: storing(func(ctx context.Context, store *snapshot.Store, ids []string) error {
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

func scanCommand() *cobra.Command {
	var asJSON bool
	var names []string
	cmd := &cobra.Command{
		Use: "scan SNAPSHOT ENV...", Short: "Look in a snapshot for the values of some variables; exit with 1 if one is there", Args: cobra.MinimumNArgs(1),
		RunE: storing(func(ctx context.Context, store *snapshot.Store, args []string) error {
			secrets := map[string]string{}
			for _, entry := range append(names, args[1:]...) {
				name, _, _ := strings.Cut(entry, "@")
				if secrets[name] = strings.TrimSpace(os.Getenv(name)); secrets[name] == "" {
					return errors.New("give the name of an exported variable, and not its value") // so it is not quoted
				}
			}
			if len(secrets) == 0 {
				return errors.New("name the variables whose values to look for")
			}
			findings, err := store.Scan(ctx, snapshot.ID(args[0]), secrets)
			if err == nil {
				err = printFindings(findings, asJSON)
			}
			if err == nil && len(findings) > 0 {
				return exitStatus(exitFound)
			}
			return err
		}),
	}
	cmd.Flags().StringArrayVar(&names, "secret", nil, "look for the value of `ENV`, as given to run")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func printFindings(findings []snapshot.Finding, asJSON bool) error {
	if asJSON {
		return printJSON(os.Stdout, append([]snapshot.Finding{}, findings...))
	}
	for _, f := range findings {
		fmt.Printf("%s: %d in %s\n", f.Secret, f.Count, printable.Line(f.Path))
	}
	return nil
}
