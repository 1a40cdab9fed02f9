package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

func removeCommand() *cobra.Command {
	var volumes bool
	cmd := &cobra.Command{
		Use: "rm NAME...", Short: "Delete saved sandboxes, or volumes", Args: cobra.MinimumNArgs(1),
		RunE: managing(func(ctx context.Context, m *sandbox.Manager, names []string) (err error) {
			remove := m.Remove
			if volumes {
				remove = m.RemoveVolume
			}
			for _, name := range names {
				err = errors.Join(err, remove(ctx, name))
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&volumes, "volumes", false, "delete the volumes of those names instead")
	return cmd
}

func collectCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: "gc", Short: "Delete leftovers, expired snapshots and logs, and trim the cache", Args: cobra.NoArgs,
		RunE: managing(func(ctx context.Context, m *sandbox.Manager, _ []string) error {
			collected, err := m.Collect(ctx)
			if asJSON {
				return errors.Join(err, printJSON(os.Stdout, collected))
			}
			fmt.Printf("%d snapshots and %d logs expired; %.1f MiB freed in the store, and %.1f MiB in the cache\n",
				collected.Snapshots, collected.Logs, mebibytes(collected.StoreBytes), mebibytes(collected.CacheBytes))
			return err
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
