// Fork sets a project up once, tries three fixes side by side, and keeps the one that works.
//
//	go run ./examples/fork
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
)

const (
	// setUpScript writes a project whose test fails.
	setUpScript = `echo 'answer() { echo $((6 + 7)); }' >lib.sh; echo '. ./lib.sh; [ $(answer) = 42 ]' >test.sh`
	// tryScript puts the operator $1 into the project, and runs the test.
	tryScript = `sed -i "s/+/$1/" lib.sh && sh test.sh`
)

// fixes are the operators to try.
var fixes = []string{"-", "*", "%"}

func main() {
	image := flag.String("image", "host", "an image with a shell")
	flag.Parse()
	cfg := sandbox.Config{Providers: auto.Providers()}
	if err := run(context.Background(), cfg, *image, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

// shell returns a command that runs script, with args as $1 and so on.
func shell(script string, args ...string) sandbox.Cmd {
	return sandbox.Cmd{Args: append([]string{"sh", "-c", script, "sh"}, args...)}
}

func run(ctx context.Context, cfg sandbox.Config, image string, out io.Writer) error {
	m, err := sandbox.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer m.Close() // closes every sandbox too
	parent, err := m.Create(ctx, sandbox.Spec{Image: image, Dir: "/project"})
	if err != nil {
		return err
	}
	if _, err := parent.Exec(ctx, shell(setUpScript)); err != nil {
		return err
	}

	// With Memory set here, a warm interpreter or database would be in each fork too.
	forks, err := parent.Fork(ctx, len(fixes), sandbox.ForkOptions{})
	if err != nil {
		return err
	}
	results := make([]sandbox.Result, len(forks))
	var attempts errgroup.Group
	for i, fork := range forks {
		attempts.Go(func() (err error) {
			results[i], err = fork.Exec(ctx, shell(tryScript, fixes[i]))
			return err
		})
	}
	if err := attempts.Wait(); err != nil {
		return err
	}

	for i, result := range results {
		if result.ExitCode != 0 {
			fmt.Fprintln(out, fixes[i], "fails")
			continue
		}
		id, err := forks[i].Snapshot(ctx, sandbox.SnapshotOptions{Dir: "/project"})
		if err != nil {
			return err
		}
		fmt.Fprintln(out, fixes[i], "passes, and is kept as snapshot", id)
	}
	return nil
}
