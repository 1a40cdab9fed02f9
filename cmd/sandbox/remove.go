package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/snapshot"
)

func removeCommand() *cobra.Command {
	var volumes bool
	cmd := &cobra.Command{
		Use: "rm NAME...", Short: "Delete saved sandboxes", Args: cobra.MinimumNArgs(1),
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
	cmd.Flags().BoolVar(&volumes, "volume", false, "delete the volumes of those names instead")
	return cmd
}

func collectCommand() *cobra.Command {
	return &cobra.Command{
		Use: "gc", Short: "Delete leftovers, and snapshots that are past their retention", Args: cobra.NoArgs,
		RunE: storing(func(ctx context.Context, store *snapshot.Store, _ []string) error {
			collected, err := store.Collect(ctx)
			if err == nil {
				fmt.Printf("%d snapshots expired; %.1f MiB freed\n", len(collected.Expired), mebibytes(collected.Bytes))
			}
			return err
		}),
	}
}
