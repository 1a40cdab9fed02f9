package main

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// stopCommand returns `sandbox stop`.
func stopCommand() *cobra.Command {
	var seconds int
	cmd := &cobra.Command{
		Use: "stop NAME...", Short: "Save and end running sandboxes", Args: cobra.MinimumNArgs(1),
		Long: "Save and end running sandboxes, whichever process owns them. The command of a `sandbox run` gets SIGTERM,\n" +
			"and later SIGKILL. With --persist memory it gets neither, and is saved as it runs.",
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, names []string) error {
			return forEach(names, func(name string) error { return stop(ctx, m, name, time.Duration(seconds)*time.Second) })
		}),
	}
	cmd.Flags().IntVarP(&seconds, "timeout", "t", 10, "give the command `N` seconds to end")
	return cmd
}

// stop ends a sandbox. The command of a `sandbox run` has grace to end by itself.
func stop(ctx context.Context, m *sandbox.Manager, name string, grace time.Duration) error {
	conn, err := m.Connect(ctx, name)
	if err != nil {
		return m.Stop(ctx, name) // which knows what to do in each state
	}
	defer conn.Close()
	if conn.Info().Persistence != sandbox.Memory && endMainCommand(ctx, conn, grace) {
		select {
		case <-conn.Done(): // its owner has delivered the changes, and has closed or detached it
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(ownersGrace):
		}
	}
	if err := m.Stop(ctx, name); !errors.Is(err, sandbox.ErrNotFound) { // one without a name has gone by now
		return err
	}
	return nil
}

// ownersGrace is how long an owner has to end its sandbox once its command has ended. The command may be one that an
// earlier owner left.
const ownersGrace = 5 * time.Second

// endMainCommand ends the command of a `sandbox run`, and reports whether there was one.
func endMainCommand(ctx context.Context, conn *sandbox.Connection, grace time.Duration) (hasEnded bool) {
	main, isOfRun, err := mainCommand(ctx, conn)
	if err != nil || !isOfRun {
		return false
	}
	p, err := conn.Attach(ctx, main.ID, sandbox.AttachOptions{Stdout: io.Discard, Stderr: io.Discard, Offset: main.Offset})
	if err != nil {
		return false
	}
	defer p.Detach()
	waiting, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	if p.Signal(waiting, sandbox.SIGTERM) == nil {
		_, _ = p.Wait(waiting) // the kill does no harm if the command has ended
	}
	_ = p.Kill(ctx) // it fails only if the sandbox has ended
	return true
}
