package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// removeCommand returns `sandbox rm`.
func removeCommand() *cobra.Command {
	var volumes, force bool
	cmd := &cobra.Command{
		Use: "rm NAME...", Short: "Delete saved sandboxes, or volumes", Args: cobra.MinimumNArgs(1),
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, names []string) error {
			return forEach(names, func(name string) error {
				if volumes {
					return m.RemoveVolume(ctx, name)
				}
				return removeSandbox(ctx, m, name, force)
			})
		}),
	}
	cmd.Flags().BoolVar(&volumes, "volumes", false, "delete the volumes of those names instead")
	cmd.Flags().BoolVarP(&force, "force", "f", false, "stop a sandbox that is running, and ignore one that is absent")
	cmd.MarkFlagsMutuallyExclusive("force", "volumes")
	return cmd
}

// removeSandbox deletes a name, and the output that `sandbox logs` has for it.
func removeSandbox(ctx context.Context, m *sandbox.Manager, name string, force bool) error {
	if force {
		// What a save leaves out does not matter, unless it is a volume's. The volume's next user is told.
		err := stop(ctx, m, name, 0)
		if err != nil && !errors.Is(err, sandbox.ErrNotFound) && !errors.Is(err, sandbox.ErrNotSaved) {
			return err
		}
	}
	err := m.Remove(ctx, name)
	switch {
	case errors.Is(err, sandbox.ErrInUse):
		return fmt.Errorf("%w; --force stops a running one first", err)
	case err != nil && (!force || !errors.Is(err, sandbox.ErrNotFound)):
		return err
	}
	removeOutput(name)
	return nil
}

// forEach calls act with every name, even after a failure, and returns all the errors.
func forEach(names []string, act func(name string) error) error {
	var errs []error
	for _, name := range names {
		errs = append(errs, act(name))
	}
	return errors.Join(errs...)
}
