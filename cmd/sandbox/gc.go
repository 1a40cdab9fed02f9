package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/snapshot"
)

// collectCommand returns `sandbox gc`.
func collectCommand() *cobra.Command {
	var asJSON, upgrade bool
	cmd := &cobra.Command{
		Use:   "gc [URL]",
		Short: "Delete leftovers, expired snapshots and logs, and trim the cache",
		Args:  cobra.MaximumNArgs(1),
		Long: "Delete leftovers, expired snapshots and logs, and trim the cache. In the bucket of $SANDBOX_REMOTE, and in\n" +
			"the one at URL, free the contents that no snapshot there needs.",
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			var inBucket snapshot.RemoteCollected
			if len(args) > 0 || upgrade {
				var err error
				if inBucket, err = collectBucket(ctx, m, args, upgrade); err != nil {
					return err
				}
			}
			collected, err := m.Collect(ctx)
			collected.Remote.Bundles += inBucket.Bundles
			// These counts are not added, since both may be of the same bucket.
			collected.Remote.Withheld = max(collected.Remote.Withheld, inBucket.Withheld)
			if asJSON {
				printErr := printJSON(os.Stdout, collected)
				return errors.Join(err, printErr)
			}
			printCollected(collected)
			return err
		}),
	}
	cmd.Flags().BoolVar(&upgrade, "upgrade-bucket", false,
		"free what the first release pushed too; that release then refuses the bucket")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// collectBucket collects the bucket that args name, or else that of $SANDBOX_REMOTE.
func collectBucket(
	ctx context.Context, m *sandbox.Manager, args []string, upgrade bool,
) (snapshot.RemoteCollected, error) {
	remote, err := namedRemote(ctx, args)
	if err != nil {
		return snapshot.RemoteCollected{}, err
	}
	store, err := m.Snapshots()
	if err != nil {
		return snapshot.RemoteCollected{}, err
	}
	if upgrade {
		if err := store.UpgradeRemote(ctx, remote); err != nil {
			return snapshot.RemoteCollected{}, err
		}
	}
	return store.CollectRemote(ctx, remote)
}

func printCollected(collected sandbox.Collected) {
	fmt.Printf("%d snapshots and %d logs expired; %.1f MiB freed in the store, and %.1f MiB in the cache\n",
		collected.Snapshots, collected.Logs, mebibytes(collected.StoreBytes), mebibytes(collected.CacheBytes))
	if collected.Remote.Bundles > 0 {
		fmt.Printf("%d bundles deleted from the bucket\n", collected.Remote.Bundles)
	}
	if collected.Remote.Withheld > 0 {
		fmt.Printf("%d unneeded bundles of the first release stay in the bucket; once no machine runs that release, "+
			"--upgrade-bucket frees them\n", collected.Remote.Withheld)
	}
}
