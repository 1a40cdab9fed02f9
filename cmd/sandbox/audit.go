package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
)

// auditCommand returns `sandbox audit`.
func auditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "audit", Short: "Export, verify, read and delete the signed record", Args: cobra.NoArgs,
		Long: "Export, verify, read and delete the signed record. A LOG is a log's id or a sandbox's name.",
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(listLogsCommand(), exportLogCommand(), removeLogsCommand(), keyCommand(), headCommand())
	cmd.AddCommand(verifyCommand(), showCommand(), allowlistCommand())
	return cmd
}

func listLogsCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: "ls", Short: "List logs, oldest first", Args: cobra.NoArgs,
		RunE: withLogs(func(ctx context.Context, m *sandbox.Manager, logs *audit.Store, _ []string) error {
			all, listErr := logs.List(ctx)
			known, _ := m.List(ctx, nil) // if this fails, the logs are listed without their sandboxes
			states := map[string]string{}
			for _, l := range known {
				states[l.Log] = l.Name + " " + string(l.State)
			}
			printErr := printList(all, asJSON, "LOG\tCHANGED\tBYTES\tSANDBOX", func(l audit.Info) []string {
				return []string{l.ID, localTime(l.Changed), fmt.Sprint(l.Size), states[l.ID]}
			})
			return errors.Join(listErr, printErr)
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func exportLogCommand() *cobra.Command {
	var output outputFlag
	cmd := &cobra.Command{
		Use: "export LOG [FILE]", Short: "Write a log as a bundle, or to standard output", Args: cobra.RangeArgs(1, 2),
		RunE: withLogs(func(ctx context.Context, m *sandbox.Manager, logs *audit.Store, args []string) error {
			return output.write(args[1:], func(w io.Writer) error {
				return logs.Export(ctx, logIDOf(ctx, m, args[0]), w)
			})
		}),
	}
	output.register(cmd.Flags())
	return cmd
}

func keyCommand() *cobra.Command {
	return &cobra.Command{
		Use: "key", Short: "Print the public key, which verify takes", Args: cobra.NoArgs,
		RunE: withLogs(func(_ context.Context, _ *sandbox.Manager, logs *audit.Store, _ []string) error {
			_, err := os.Stdout.Write(logs.PublicKey())
			return err
		}),
	}
}

func headCommand() *cobra.Command {
	return &cobra.Command{
		Use: "head LOG", Short: "Print a log's signed head, to keep elsewhere", Args: cobra.ExactArgs(1),
		RunE: withLogs(func(ctx context.Context, m *sandbox.Manager, logs *audit.Store, args []string) error {
			head, err := logs.Head(ctx, logIDOf(ctx, m, args[0]))
			if err != nil {
				return err
			}
			return printJSON(os.Stdout, head)
		}),
	}
}

func removeLogsCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rm LOG...", Short: "Delete logs, unless their sandboxes are running", Args: cobra.MinimumNArgs(1),
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, names []string) error {
			return forEach(names, func(name string) error { return m.RemoveLog(ctx, logIDOf(ctx, m, name)) })
		}),
	}
}

// withLogs is like withManager, for work that needs the audit logs too.
func withLogs(work func(context.Context, *sandbox.Manager, *audit.Store, []string) error) runFunc {
	return withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
		logs, err := m.Audit()
		if err != nil {
			return err
		}
		return work(ctx, m, logs, args)
	})
}

// logIDOf returns the id of the log of the sandbox that has that name or id. Any other name is taken for a log's id.
func logIDOf(ctx context.Context, m *sandbox.Manager, name string) string {
	known, _ := m.List(ctx, nil) // if this fails, name is taken for a log's id
	for _, l := range known {
		if l.Log != "" && (l.Name == name || l.ID == name) {
			return l.Log
		}
	}
	return name
}
