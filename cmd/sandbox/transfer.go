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

// transferCommands move snapshots into and out of the store.
func transferCommands() []*cobra.Command {
	saved := labels{}
	save := &cobra.Command{
		Use: "save DIR", Short: "Take a snapshot of a host directory, and print its id", Args: cobra.ExactArgs(1),
		RunE: storing(func(ctx context.Context, store *snapshot.Store, args []string) error {
			return printID(store.Save(ctx, args[0], snapshot.SaveOptions{Labels: saved}))
		}),
	}
	save.Flags().Var(text{saved}, "label", "label it with `K=V`")
	var output outputFlag
	export := &cobra.Command{
		Use: "export SNAPSHOT [FILE]", Short: "Write a snapshot as one file, or to standard output", Args: cobra.RangeArgs(1, 2),
		RunE: storing(func(ctx context.Context, store *snapshot.Store, args []string) error {
			return output.write(args[1:], func(w io.Writer) error { return store.Export(ctx, snapshot.ID(args[0]), w) })
		}),
	}
	output.register(export.Flags())
	return []*cobra.Command{save, export, {
		Use: "extract SNAPSHOT DIR", Short: "Write a directory snapshot to a new host directory", Args: cobra.ExactArgs(2),
		RunE: storing(func(ctx context.Context, store *snapshot.Store, args []string) error {
			return store.Extract(ctx, snapshot.ID(args[0]), args[1])
		}),
	}, {
		Use: "import [FILE]", Short: "Add an exported snapshot, and print its id", Args: cobra.MaximumNArgs(1),
		RunE: storing(func(ctx context.Context, store *snapshot.Store, args []string) (err error) {
			file := os.Stdin
			if len(args) > 0 && args[0] != "-" {
				if file, err = os.Open(args[0]); err != nil {
					return err
				}
			}
			defer context.AfterFunc(ctx, func() { file.Close() })()
			return printID(store.Import(ctx, file))
		}),
	}, withRemote("push", "Send a snapshot to a bucket", func(ctx context.Context, store *snapshot.Store, id snapshot.ID, remote snapshot.Remote) error {
		sent, err := store.Push(ctx, id, remote)
		if err == nil {
			fmt.Printf("%.1f MiB sent\n", mebibytes(sent))
		}
		return err
	}), withRemote("pull", "Fetch a snapshot from a bucket", func(ctx context.Context, store *snapshot.Store, id snapshot.ID, remote snapshot.Remote) error {
		return store.Pull(ctx, id, remote)
	}), withRemote("rm-remote", "Delete a snapshot from a bucket", removeRemote)}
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

func withRemote(name, short string, act func(context.Context, *snapshot.Store, snapshot.ID, snapshot.Remote) error) *cobra.Command {
	return &cobra.Command{
		Use: name + " SNAPSHOT [URL]", Short: short + ", s3://NAME or file:///DIR (default $SANDBOX_REMOTE)", Args: cobra.RangeArgs(1, 2),
		RunE: storing(func(ctx context.Context, store *snapshot.Store, args []string) error {
			remote, err := namedRemote(ctx, args[1:])
			if err != nil {
				return err
			}
			return act(ctx, store, snapshot.ID(args[0]), remote)
		}),
	}
}
