// Rebase moves a project onto a patched base image, and keeps its work.
//
//	go run ./examples/rebase -old debian:12.1 -new debian:12
package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"log"
	"os"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
)

func main() {
	old := flag.String("old", "", "the image to start on")
	patched := flag.String("new", "", "the image to move to")
	flag.Parse()
	cfg := sandbox.Config{Providers: auto.Providers()}
	if err := run(context.Background(), cfg, *old, *patched, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, cfg sandbox.Config, old, patched string, out io.Writer) error {
	m, err := sandbox.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer m.Close()
	work := sandbox.Cmd{
		Args:   []string{"sh", "-c", `. /etc/os-release; echo "built on $PRETTY_NAME" >>log; cat log`},
		Stdout: out, Stderr: out,
	}

	// Only the mounts are kept, so nothing ties the project to its image.
	sb, err := m.Create(ctx, sandbox.Spec{
		Image: old, Persistence: sandbox.Directory, Mounts: []sandbox.Mount{{Path: "/project"}}, Dir: "/project",
	})
	if err != nil {
		return err
	}
	name := sb.Info().Name
	if _, err := sb.Exec(ctx, work); err != nil {
		return err
	}
	if err := sb.Pause(ctx); err != nil {
		return err
	}

	// This could be another process, weeks later.
	if sb, err = m.Resume(ctx, name, sandbox.Spec{Image: patched}); err != nil {
		return err
	}
	_, err = sb.Exec(ctx, work)

	// Clean up even if the command could not run.
	closeErr := sb.Close()
	removeErr := m.Remove(ctx, name)
	return errors.Join(err, closeErr, removeErr)
}
