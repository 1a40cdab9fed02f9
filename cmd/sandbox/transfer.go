package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox/snapshot"
)

// transferCommands returns the subcommands of `sandbox snapshot` that move snapshots into and out of the store.
func transferCommands() []*cobra.Command {
	return []*cobra.Command{
		saveCommand(), exportCommand(), extractCommand(), importCommand(),
		withRemote("push", "Send a snapshot to a bucket", push),
		withRemote("pull", "Fetch a snapshot from a bucket", pull),
		withRemote("rm-remote", "Delete a snapshot from a bucket", removeRemote),
	}
}

func saveCommand() *cobra.Command {
	saved := labels{}
	cmd := &cobra.Command{
		Use: "save DIR", Short: "Take a snapshot of a host directory, and print its id", Args: cobra.ExactArgs(1),
		RunE: withStore(func(ctx context.Context, store *snapshot.Store, args []string) error {
			return printID(store.Save(ctx, args[0], snapshot.SaveOptions{Labels: saved}))
		}),
	}
	cmd.Flags().Var(textFlag{saved}, "label", "label it with `K=V`")
	return cmd
}

func exportCommand() *cobra.Command {
	var output outputFlag
	cmd := &cobra.Command{
		Use: "export SNAPSHOT [FILE]", Short: "Write a snapshot as one file, or to standard output",
		Args: cobra.RangeArgs(1, 2),
		RunE: withStore(func(ctx context.Context, store *snapshot.Store, args []string) error {
			return output.write(args[1:], func(w io.Writer) error { return store.Export(ctx, snapshot.ID(args[0]), w) })
		}),
	}
	output.register(cmd.Flags())
	return cmd
}

func extractCommand() *cobra.Command {
	return &cobra.Command{
		Use: "extract SNAPSHOT DIR", Short: "Write a directory snapshot to a new host directory",
		Args: cobra.ExactArgs(2),
		RunE: withStore(func(ctx context.Context, store *snapshot.Store, args []string) error {
			return store.Extract(ctx, snapshot.ID(args[0]), args[1])
		}),
	}
}

func importCommand() *cobra.Command {
	return &cobra.Command{
		Use: "import [FILE]", Short: "Add an exported snapshot, and print its id", Args: cobra.MaximumNArgs(1),
		RunE: withStore(func(ctx context.Context, store *snapshot.Store, args []string) error {
			path := "-"
			if len(args) > 0 {
				path = args[0]
			}
			file, err := openInput(path)
			if err != nil {
				return err
			}
			stop := context.AfterFunc(ctx, func() { file.Close() }) // so that a signal ends a read that waits
			defer stop()
			return printID(store.Import(ctx, file))
		}),
	}
}

// A remoteFunc does something with one snapshot and a bucket.
type remoteFunc func(context.Context, *snapshot.Store, snapshot.ID, snapshot.Remote) error

func push(ctx context.Context, store *snapshot.Store, id snapshot.ID, remote snapshot.Remote) error {
	sent, err := store.Push(ctx, id, remote)
	if err != nil {
		return err
	}
	fmt.Printf("%.1f MiB sent\n", mebibytes(sent))
	return nil
}

func pull(ctx context.Context, store *snapshot.Store, id snapshot.ID, remote snapshot.Remote) error {
	return store.Pull(ctx, id, remote)
}

func removeRemote(ctx context.Context, store *snapshot.Store, id snapshot.ID, remote snapshot.Remote) error {
	return store.RemoveRemote(ctx, id, remote)
}

// namedRemote opens the bucket whose URL is in args, or else that of $SANDBOX_REMOTE.
func namedRemote(ctx context.Context, args []string) (snapshot.Remote, error) {
	url := os.Getenv("SANDBOX_REMOTE")
	if len(args) > 0 {
		url = cmp.Or(args[0], url)
	}
	if url == "" {
		return nil, errors.New("name a bucket, or set SANDBOX_REMOTE")
	}
	return openRemote(ctx, url)
}

// withRemote returns a command that calls act with the snapshot and the bucket in its arguments.
func withRemote(name, short string, act remoteFunc) *cobra.Command {
	return &cobra.Command{
		Use:   name + " SNAPSHOT [URL]",
		Short: short + ", s3://NAME or file:///DIR (default $SANDBOX_REMOTE)",
		Args:  cobra.RangeArgs(1, 2),
		RunE: withStore(func(ctx context.Context, store *snapshot.Store, args []string) error {
			remote, err := namedRemote(ctx, args[1:])
			if err != nil {
				return err
			}
			return act(ctx, store, snapshot.ID(args[0]), remote)
		}),
	}
}
