package main

import (
	"cmp"
	"context"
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
	var f doctorFlags
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Show what each provider can do on this host, and the remedy for what it cannot",
		Long: "Show what each provider can do on this host, and the remedy for what it cannot.\n" +
			"It exits with 0 if a Linux program can run, and otherwise with 1.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.examine(cmd.Context(), cmd.OutOrStdout()) },
	}
	cmd.Flags().BoolVar(&f.asJSON, "json", false, "print JSON")
	f.cluster.register(cmd.Flags())
	return cmd
}

// doctorFlags are the flags of `sandbox doctor`.
type doctorFlags struct {
	asJSON  bool
	cluster clusterFlags
}

// examine prints each provider's status, and then the verdict.
func (f *doctorFlags) examine(ctx context.Context, w io.Writer) error {
	providers, err := f.cluster.providers(nil)
	if err != nil {
		return err
	}
	m, err := openManager(ctx, providers)
	if err != nil {
		return err
	}
	defer m.Close()
	statuses, err := m.Providers(ctx)
	if err != nil {
		return err
	}
	verdict, status := verdictOn(statuses)
	if f.asJSON {
		return cmp.Or(printJSON(w, statuses), status)
	}
	for _, status := range statuses {
		printStatus(w, status)
	}
	fmt.Fprintf(w, "\n%s\n", forUser(verdict))
	return status
}

// verdictOn says whether a Linux program can run, in words and as the command's result.
func verdictOn(statuses []sandbox.ProviderStatus) (verdict string, _ error) {
	var ready, sharingKernel []string
	remedies := map[sandbox.Isolation]string{}
	for _, s := range statuses {
		switch {
		case s.Isolation == sandbox.Wasm:
		case s.Obstacle != nil:
			remedies[s.Isolation] = cmp.Or(remedies[s.Isolation], s.Obstacle.Remedy)
		case s.Isolation == sandbox.Container:
			sharingKernel = append(sharingKernel, s.Provider)
		default:
			ready = append(ready, s.Provider)
		}
	}
	if len(ready) > 0 {
		return "Linux programs can run, on " + strings.Join(ready, " and ") + ".", nil
	}
	if len(sharingKernel) > 0 {
		verdict = "Linux programs can run, but only with `--isolation container`, on " + sharingKernel[0] + "."
		if remedy := remedies[sandbox.UserKernel]; remedy != "" {
			verdict += " For a stronger boundary, " + remedy + "."
		}
		return verdict, nil
	}
	verdict = "No Linux program can run."
	remedy := cmp.Or(remedies[sandbox.UserKernel], remedies[sandbox.Container], remedies[sandbox.MicroVM])
	if remedy != "" {
		verdict += " First " + remedy + "."
	}
	return verdict, exitStatus(1)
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
