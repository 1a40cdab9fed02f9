package main

import (
	"cmp"
	"os"
	"os/signal"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/far"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/remote"
	"github.com/sandbox/sandbox/runc"
)

// addViaFlag gives every command --via. It sets the variable, which a background owner then has too.
func addViaFlag(root *cobra.Command) {
	root.PersistentFlags().Func("via",
		"use the engines of the Linux machine that `COMMAND` reaches, such as 'ssh box' (default $"+remote.Variable+")",
		func(command string) error { return os.Setenv(remote.Variable, command) })
}

// remoteCommand is what --via runs on the far side.
func remoteCommand() *cobra.Command {
	return &cobra.Command{
		Use: "remote", Args: cobra.NoArgs, Hidden: true,
		Short: "Serve another machine's --via on the standard streams",
		RunE: func(cmd *cobra.Command, _ []string) error {
			opts := far.Options{
				MemoryDir: cmp.Or(os.Getenv("SANDBOX_MEMORY_DIR"), hostfs.DefaultMemoryDir), MaxCache: cache.DefaultLimit,
				Providers: []sandbox.Provider{
					firecracker.New(firecracker.Options{}), gvisor.New(gvisor.Options{}), runc.New(runc.Options{}),
				},
			}
			if err := readMaxCache(&opts.MaxCache); err != nil {
				return err
			}
			if os.Getenv(far.HolderVariable) == "" {
				return far.Relay(cmd.Context(), os.Stdin, os.Stdout)
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), stopSignals...)
			defer stop()
			return far.Hold(ctx, opts)
		},
	}
}
