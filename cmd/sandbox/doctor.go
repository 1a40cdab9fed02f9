package main

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// doctorCommand returns `sandbox doctor`.
func doctorCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Show what each provider can do on this host, and the remedy for what it cannot",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			m, err := openManager(cmd.Context())
			if err != nil {
				return err
			}
			defer m.Close()
			statuses, err := m.Providers(cmd.Context())
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), statuses)
			}
			for _, status := range statuses {
				printStatus(cmd.OutOrStdout(), status)
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// printStatus prints what one provider can do. Features that are missing for the same reason share a line.
func printStatus(w io.Writer, status sandbox.ProviderStatus) {
	if status.Obstacle != nil {
		fmt.Fprintf(w, "%s (%s): unavailable\n", status.Provider, status.Isolation)
		printObstacle(w, "because", *status.Obstacle)
		return
	}
	caps := status.Capabilities
	fmt.Fprintf(w, "%s (%s): ready, %s\n  persistence: %s\n",
		status.Provider, status.Isolation, caps.Version, caps.Persistence)
	if caps.NoMorePersistence.Reason != "" {
		printObstacle(w, "no more, because", caps.NoMorePersistence)
	}
	for line := range slices.Chunk(caps.Features, 6) {
		fmt.Fprintf(w, "  has: %s\n", joinFeatures(line))
	}
	lacking := map[sandbox.Obstacle][]sandbox.Feature{}
	for _, feature := range slices.Sorted(maps.Keys(caps.Missing)) {
		lacking[caps.Missing[feature]] = append(lacking[caps.Missing[feature]], feature)
	}
	for _, features := range slices.SortedFunc(maps.Values(lacking), slices.Compare) {
		printObstacle(w, "lacks "+joinFeatures(features), caps.Missing[features[0]])
	}
}

func printObstacle(w io.Writer, label string, obstacle sandbox.Obstacle) {
	fmt.Fprintf(w, "  %s: %s\n", label, forUser(obstacle.Reason))
	if obstacle.Remedy != "" {
		fmt.Fprintf(w, "    remedy: %s\n", forUser(obstacle.Remedy))
	}
}

func joinFeatures(features []sandbox.Feature) string {
	names := make([]string, len(features))
	for i, feature := range features {
		names[i] = string(feature)
	}
	return strings.Join(names, ", ")
}
