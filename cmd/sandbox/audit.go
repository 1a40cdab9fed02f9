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

func auditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "audit", Short: "Export, verify, read and delete the signed record", Args: cobra.NoArgs,
		Long: "Export, verify, read and delete the signed record. A LOG is a log's id or a sandbox's name.",
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	var asJSON bool
	list := &cobra.Command{
		Use: "ls", Short: "List logs, oldest first", Args: cobra.NoArgs,
		RunE: logging(func(ctx context.Context, m *sandbox.Manager, logs *audit.Store, _ []string) error {
			all, err := logs.List(ctx)
			known, _ := m.List(ctx, nil) // it only adds names
			states := map[string]string{}
			for _, l := range known {
				states[l.Log] = l.Name + " " + string(l.State)
			}
			return errors.Join(err, printList(all, asJSON, "LOG\tCHANGED\tBYTES\tSANDBOX", func(l audit.Info) []string {
				return []string{l.ID, localTime(l.Changed), fmt.Sprint(l.Size), states[l.ID]}
			}))
		}),
	}
	list.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	var output outputFlag
	export := &cobra.Command{
		Use: "export LOG [FILE]", Short: "Write a log as a bundle, or to standard output", Args: cobra.RangeArgs(1, 2),
		RunE: logging(func(ctx context.Context, m *sandbox.Manager, logs *audit.Store, args []string) error {
			return output.write(args[1:], func(w io.Writer) error { return logs.Export(ctx, logOf(ctx, m, args[0]), w) })
		}),
	}
	output.register(export.Flags())
	cmd.AddCommand(list, export, removeLogsCommand(), verifyCommand(), showCommand(), allowlistCommand())
	cmd.AddCommand(&cobra.Command{
		Use: "key", Short: "Print the public key, which verify takes", Args: cobra.NoArgs,
		RunE: logging(func(_ context.Context, _ *sandbox.Manager, logs *audit.Store, _ []string) error {
			_, err := os.Stdout.Write(logs.PublicKey())
			return err
		}),
	}, &cobra.Command{
		Use: "head LOG", Short: "Print a log's signed head, to keep elsewhere", Args: cobra.ExactArgs(1),
		RunE: logging(func(ctx context.Context, m *sandbox.Manager, logs *audit.Store, args []string) error {
			head, err := logs.Head(ctx, logOf(ctx, m, args[0]))
			if err != nil {
				return err
			}
			return printJSON(os.Stdout, head)
		}),
	})
	return cmd
}

func removeLogsCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rm LOG...", Short: "Delete logs, unless their sandboxes are running", Args: cobra.MinimumNArgs(1),
		RunE: managing(func(ctx context.Context, m *sandbox.Manager, names []string) error {
			var errs []error
			for _, name := range names {
				errs = append(errs, m.RemoveLog(ctx, logOf(ctx, m, name)))
			}
			return errors.Join(errs...)
		}),
	}
}

// logging is like managing, for work on the logs.
func logging(work func(context.Context, *sandbox.Manager, *audit.Store, []string) error) func(*cobra.Command, []string) error {
	return managing(func(ctx context.Context, m *sandbox.Manager, args []string) error {
		logs, err := m.Audit()
		if err != nil {
			return err
		}
		return work(ctx, m, logs, args)
	})
}

func logOf(ctx context.Context, m *sandbox.Manager, name string) string {
	known, _ := m.List(ctx, nil) // then it is taken for a log's id
	for _, l := range known {
		if l.Log != "" && (l.Name == name || l.ID == name) {
			return l.Log
		}
	}
	return name
}
