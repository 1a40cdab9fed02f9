package main

import (
	"errors"
	"fmt"
	"os/signal"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox/internal/engine/install"
	"github.com/sandbox/sandbox/internal/sys/programs"
)

// installCommand returns `sandbox install`.
func installCommand() *cobra.Command {
	var release install.Release
	gvisor := &cobra.Command{
		Use: "gvisor", Short: "Fetch a release of gVisor from its makers, and verify it", Args: cobra.NoArgs,
		Long: "Fetch a release of gVisor from its makers into ~/.local/share/sandbox, and verify its SHA-512.\n" +
			"It needs no root. The library looks there for engines before it looks on PATH.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := signal.NotifyContext(cmd.Context(), stopSignals...)
			defer stop()
			path, version, err := install.GVisor(ctx, release, programs.OwnDir())
			if err != nil {
				return fmt.Errorf("install gVisor: %w", err)
			}
			fmt.Fprintf(cmd.OutOrStdout(), "%s is at %s. `sandbox doctor` says what it can do here.\n", version, path)
			return nil
		},
	}
	flags := gvisor.Flags()
	flags.StringVar(&release.Name, "release", "latest", "fetch the release of this `DATE`, such as 20260817")
	flags.StringVar(&release.Site, "from", install.GVisorSite, "fetch from a mirror at this `URL`")
	flags.StringVar(&release.SHA512, "sha512", "", "accept only this `SUM`, in place of the one that is published")

	cmd := &cobra.Command{
		Use: "install", Short: "Install an engine for this user", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return errors.New("name the engine: `sandbox install gvisor`") },
	}
	cmd.AddCommand(gvisor)
	return cmd
}
