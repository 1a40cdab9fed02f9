package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/catalog"
)

// copyCommand returns `sandbox cp`.
func copyCommand() *cobra.Command {
	var user string
	cmd := &cobra.Command{
		Use: "cp SOURCE TARGET", Short: "Copy files into or out of a sandbox", Args: cobra.ExactArgs(2),
		Long: "Copy a file or a directory. Write the sandbox's side as NAME:PATH. A TARGET that is a directory gets\n" +
			"the SOURCE under its own name, or only its contents if SOURCE ends in \"/.\".",
		Example: "  sandbox cp data.csv dev:/tmp/\n  sandbox cp dev:/workspace/dist .",
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			from, to := parseLocation(args[0]), parseLocation(args[1])
			if (from.sandbox == "") == (to.sandbox == "") {
				return errors.New("one of the two paths must be NAME:PATH, and the other this machine's")
			}
			if from.path == "-" || to.path == "-" {
				return errors.New("to copy a stream, use `sandbox exec -i NAME -- tar`")
			}
			return borrow(ctx, m, cmp.Or(from.sandbox, to.sandbox), func(sb borrowed) error {
				if to.sandbox != "" {
					return copyIn(ctx, sb.Files().As(user), from.path, to.path)
				}
				return copyOut(ctx, sb.Files().As(user), from.path, to.path)
			})
		}),
	}
	cmd.Flags().StringVarP(&user, "user", "u", "", "read and write in the sandbox as `USER[:GROUP]`")
	return cmd
}

// A location is a path in a sandbox or, if that is empty, on this machine.
type location struct{ sandbox, path string }

// parseLocation takes a text for this machine's path unless it starts with a name and a colon.
func parseLocation(text string) location {
	name, inGuest, hasColon := strings.Cut(text, ":")
	if !hasColon || filepath.VolumeName(text) != "" || catalog.CheckName(name) != nil {
		return location{path: text}
	}
	return location{name, cmp.Or(inGuest, ".")}
}

// nameIn returns the name that source gets in a target directory, which is "." for its contents alone.
func nameIn(source string) string {
	if name := path.Base(filepath.ToSlash(source)); name != ".." && name != "/" {
		return name
	}
	return "."
}

// errNoDirectory is the copy of a file to a path that ends in a slash and does not exist.
var errNoDirectory = errors.New("the target directory does not exist")

func copyIn(ctx context.Context, files sandbox.Files, source, target string) error {
	sourceInfo, err := os.Stat(source)
	if err != nil {
		return err
	}
	info, err := files.Stat(ctx, target)
	switch {
	case err == nil && info.Mode.IsDir():
		target = path.Join(target, nameIn(source))
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return err
	case strings.HasSuffix(target, "/") && !sourceInfo.IsDir():
		return fmt.Errorf("%s: %w", target, errNoDirectory)
	}
	return files.CopyIn(ctx, source, target)
}

func copyOut(ctx context.Context, files sandbox.Files, source, target string) error {
	sourceInfo, err := files.Stat(ctx, source)
	if err != nil {
		return err
	}
	info, err := os.Stat(target)
	switch {
	case err == nil && info.IsDir():
		target = filepath.Join(target, nameIn(source))
	case strings.HasSuffix(filepath.ToSlash(target), "/") && !sourceInfo.Mode.IsDir():
		return fmt.Errorf("%s: %w", target, errNoDirectory)
	}
	return files.CopyOut(ctx, source, target)
}
