package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/specfile"
)

// buildFlags are the flags of `sandbox build`.
type buildFlags struct {
	specFlags
	opts                      build.Options
	args, images, lateSecrets []string
	timeout                   specfile.Duration
	enter, quiet, asJSON      bool
	bundle                    string
}

// buildCommand returns `sandbox build`.
func buildCommand() *cobra.Command {
	var f buildFlags
	cmd := &cobra.Command{
		Use: "build -t NAME [flags] DIR", Short: "Build an image from a Dockerfile", Args: cobra.ExactArgs(1),
		DisableFlagsInUseLine: true,
		Long: "Build the image built:NAME from a Dockerfile, with DIR as its context. Each RUN is a sandbox, and\n" +
			"reaches only the hosts that the flags allow.",
		Example: "  sandbox build -t app --allow mirror.example .\n  sandbox run --image built:app",
		RunE:    func(cmd *cobra.Command, args []string) error { return f.run(cmd.Context(), args[0]) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVarP(&f.opts.Name, "tag", "t", "", "call the image built:`NAME`")
	flags.StringVarP(&f.opts.File, "file", "f", "", "read this `FILE`, or - for standard input (default DIR/Dockerfile)")
	flags.StringArrayVar(&f.args, "build-arg", nil, "give an ARG the value `K=V`, or with K alone this shell's")
	flags.StringVar(&f.opts.Target, "target", "", "build this `STAGE` (default the last)")
	flags.StringArrayVar(&f.images, "build-context", nil, "use an image in the place of one that FROM names: `NAME=REF`")
	flags.BoolVar(&f.opts.NoCache, "no-cache", false, "run every step again")
	flags.Var(textFlag{&f.timeout}, "timeout", "kill a step after this `TIME`")
	flags.StringArrayVar(&f.lateSecrets, "late-secret", nil, "give the real value of `ENV` to the steps that mount it")
	flags.BoolVar(&f.enter, "enter", false, "start a shell in a step that fails")
	flags.BoolVarP(&f.quiet, "quiet", "q", false, "show only a step that fails")
	flags.BoolVar(&f.asJSON, "json", false, "print the image as JSON")
	flags.StringVar(&f.bundle, "audit-bundle", "", "write the signed record of each step that runs to `FILE`.N")
	f.registerBoundary(flags)
	return cmd
}

// options returns the build's options, but for its progress.
func (f *buildFlags) options(dir string) (opts build.Options, err error) {
	opts = f.opts
	opts.Context = dir
	if opts.Name == "" {
		return opts, errors.New("name the image with -t NAME")
	}
	if opts.Spec, err = f.build(); err != nil {
		return opts, err
	}
	opts.Spec.Lifetime = time.Duration(f.timeout)
	if opts.File == "-" {
		opts.File = "standard input"
		if opts.Dockerfile, err = io.ReadAll(io.LimitReader(os.Stdin, 16<<20)); err != nil {
			return opts, err
		}
	}
	opts.Args, opts.Images, opts.LateSecrets = map[string]string{}, map[string]string{}, map[string]egress.Source{}
	for _, entry := range f.args {
		name, value, ok := strings.Cut(entry, "=")
		if !ok {
			value, ok = os.LookupEnv(name)
		}
		if ok { // as in Docker, a variable that is not set leaves the default
			opts.Args[name] = value
		}
	}
	for _, entry := range f.images {
		name, image, ok := strings.Cut(entry, "=")
		if !ok {
			return opts, fmt.Errorf("--build-context %s: use NAME=REF", entry)
		}
		opts.Images[name] = strings.TrimPrefix(image, "docker-image://")
	}
	for _, name := range f.lateSecrets {
		if _, set := os.LookupEnv(name); !set {
			return opts, errors.New("--late-secret: give the name of an exported variable")
		}
		opts.LateSecrets[name] = egress.Env(name)
	}
	return opts, checkOutput("--audit-bundle", f.bundle)
}

func (f *buildFlags) run(ctx context.Context, dir string) (err error) {
	opts, err := f.options(dir)
	if err != nil {
		return err
	}
	building, signals := catchSignals(ctx)
	m, err := openManager(building, f.providers)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, m.Close()) }()
	progress := &buildProgress{quiet: f.quiet}
	if f.enter {
		opts.OnFailure = enterStep
	} else {
		progress.hint = "; with --enter you get a shell there"
	}
	img, err := progress.build(building, m, opts)
	bundleErr := f.writeBundles(ctx, m, progress.logs)
	switch {
	case building.Err() != nil:
		return signals.status()
	case err != nil || bundleErr != nil:
		return errors.Join(err, bundleErr)
	case f.asJSON:
		return printJSON(os.Stdout, img)
	}
	fmt.Println("built:" + img.Name)
	return nil
}

// writeBundles writes each step's record, if --audit-bundle is given.
func (f *buildFlags) writeBundles(ctx context.Context, m *sandbox.Manager, ids []string) error {
	if f.bundle == "" {
		return nil
	}
	logs, err := m.Audit()
	if err != nil {
		return err
	}
	for i, id := range ids {
		export := func(w io.Writer) error { return logs.Export(ctx, id, w) }
		if err := writeOutput(fmt.Sprint(f.bundle, ".", i+1), export); err != nil {
			return err
		}
	}
	return nil
}

// enterStep runs a shell in the sandbox of a step that has failed, with the step's variables.
func enterStep(ctx context.Context, sb sandbox.Sandbox, cmd sandbox.Cmd) {
	tell("the step has failed; this shell is in its sandbox, and nothing that you change there is kept")
	cmd.Args, cmd.Timeout = []string{"/bin/sh"}, 0
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, standardOutput, standardError
	if isTerminal(os.Stdin) {
		cmd.Terminal = new(terminalSize())
		restore := makeRaw(os.Stdin)
		defer restore()
	}
	if _, err := sb.Exec(ctx, cmd); err != nil {
		_ = tellFailure(err) // the build's own failure gives the status
	}
}
