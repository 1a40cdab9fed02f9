package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/snapshot"
)

// imagesCommand returns `sandbox images`, which by itself lists them.
func imagesCommand() *cobra.Command {
	images := listImagesCommand("images", "List, remove, pull, export, push and commit images")
	images.AddCommand(listImagesCommand("ls", "List the built images"), exportImageCommand())
	type action = func(context.Context, *sandbox.Manager, []string) error
	add := func(use, short string, args cobra.PositionalArgs, work action) {
		images.AddCommand(&cobra.Command{Use: use, Short: short, Args: args, RunE: withManager(work)})
	}
	add("rm NAME...", "Delete the names of built images; what a sandbox or a snapshot stands on is kept",
		cobra.MinimumNArgs(1), removeImages)
	add("pull REF...", "Fetch images into the cache", cobra.MinimumNArgs(1), pullImages)
	add("tag REF NAME", "Keep any image as built:NAME", cobra.ExactArgs(2), tagImage)
	add("import FILE|- NAME", "Make an image of the files in a tar archive", cobra.ExactArgs(2), importImage)
	add("push NAME REGISTRY/NAME[:TAG]", "Upload a built image", cobra.ExactArgs(2), pushImage)
	add("commit SANDBOX|SNAPSHOT NAME", "Make an image of a saved sandbox's files, or of a snapshot",
		cobra.ExactArgs(2), commitImage)
	add("prune", "Delete cached steps, cache mounts, and the images that nothing needs", cobra.NoArgs, pruneImages)
	return images
}

func listImagesCommand(use, short string) *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.NoArgs,
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, _ []string) error {
			images, err := build.List(ctx, m)
			if err != nil {
				return err
			}
			return printList(images, asJSON, "IMAGE\tID\tSIZE\tCREATED", func(img build.Image) []string {
				_, id, _ := strings.Cut(img.ID, ":")
				return []string{"built:" + img.Name, id[:12], fmt.Sprintf("%.1f MiB", mebibytes(img.Size)), localTime(img.Created)}
			})
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// builtImage returns the reference of a built image, whose prefix may be left out.
func builtImage(name string) string { return "built:" + strings.TrimPrefix(name, "built:") }

func exportImageCommand() *cobra.Command {
	var output outputFlag
	cmd := &cobra.Command{
		Use: "export NAME [FILE]", Short: "Write a built image as an archive for `docker load`", Args: cobra.RangeArgs(1, 2),
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			return output.write(args[1:], func(w io.Writer) error { return build.Export(ctx, m, builtImage(args[0]), w) })
		}),
	}
	output.register(cmd.Flags())
	return cmd
}

func removeImages(_ context.Context, m *sandbox.Manager, names []string) error {
	var failures []error
	for _, name := range names {
		failures = append(failures, build.Remove(m, name))
	}
	return errors.Join(failures...)
}

func pullImages(ctx context.Context, m *sandbox.Manager, refs []string) error {
	for _, ref := range refs {
		if err := build.Pull(ctx, m, ref); err != nil {
			return err
		}
	}
	return nil
}

func tagImage(ctx context.Context, m *sandbox.Manager, args []string) error {
	return printImage(build.Tag(ctx, m, args[0], args[1]))
}

func importImage(ctx context.Context, m *sandbox.Manager, args []string) (err error) {
	archive := os.Stdin
	if args[0] != "-" {
		if archive, err = os.Open(args[0]); err != nil {
			return err
		}
		defer archive.Close()
	}
	return printImage(build.Import(ctx, m, archive, args[1], 0))
}

func printImage(img build.Image, err error) error {
	if err == nil {
		fmt.Println(builtImage(img.Name))
	}
	return err
}

func pushImage(ctx context.Context, m *sandbox.Manager, args []string) error {
	pinned, err := build.Push(ctx, m, builtImage(args[0]), args[1])
	if err == nil {
		fmt.Println(pinned)
	}
	return err
}

// commitImage takes the last save of a sandbox or, if there is no such name, a snapshot.
func commitImage(ctx context.Context, m *sandbox.Manager, args []string) error {
	store, err := m.Snapshots()
	if err != nil {
		return err
	}
	snapshots, err := store.List(ctx)
	if err != nil {
		return err
	}
	listings, err := m.List(ctx, nil)
	if err != nil {
		return err
	}
	for _, l := range listings {
		if l.Name == args[0] && l.ID != "" {
			return fmt.Errorf("%s is running, and its last save may be old; end it first", l.Name)
		}
		if l.Name == args[0] {
			tellLosses(l.Losses)
		}
	}
	id := snapshot.ID(args[0])
	for _, info := range snapshots {
		if info.Owner == "sandbox "+args[0] {
			id = info.ID
		}
	}
	return printImage(build.Commit(ctx, m, id, args[1]))
}

func pruneImages(ctx context.Context, m *sandbox.Manager, _ []string) error {
	freed, err := build.Prune(ctx, m)
	if err == nil {
		fmt.Printf("%.1f MiB freed\n", mebibytes(freed))
	}
	return err
}
