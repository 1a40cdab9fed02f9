package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// removeCommand returns `sandbox rm`.
func removeCommand() *cobra.Command {
	var volumes bool
	cmd := &cobra.Command{
		Use: "rm NAME...", Short: "Delete saved sandboxes, or volumes", Args: cobra.MinimumNArgs(1),
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, names []string) error {
			remove := m.Remove
			if volumes {
				remove = m.RemoveVolume
			}
			return forEach(names, func(name string) error { return remove(ctx, name) })
		}),
	}
	cmd.Flags().BoolVar(&volumes, "volumes", false, "delete the volumes of those names instead")
	return cmd
}

// forEach calls act with every name, even after a failure, and returns all the errors.
func forEach(names []string, act func(name string) error) error {
	var errs []error
	for _, name := range names {
		errs = append(errs, act(name))
	}
	return errors.Join(errs...)
}
