package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

// runFlags are the flags of `sandbox run`.
type runFlags struct {
	sandboxFlags
	commandFlags
	inBackground                        bool
	ports, lateSecrets, lateSecretFiles []string
	// output is set in a background owner, once its sandbox runs.
	output *outputFile
}

// mainLabel marks the command that a `sandbox run` owns its sandbox for.
const mainLabel = "main command"

var errNoCommand = errors.New("no command, and the image names none; use `sandbox run [flags] -- CMD [ARG...]`")

// runCommand returns `sandbox run`.
func runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use: "run [flags] [-- CMD [ARG...]]", Short: "Run a command in a new sandbox", DisableFlagsInUseLine: true,
		Long: "Run a command in a new sandbox, and exit with its status: 124 on a timeout, 125 if the\n" +
			"sandbox itself failed, 126 if it cannot be run, 127 if it is not found, 128+n on a signal.\n" +
			"With no command, it runs the image's ENTRYPOINT and CMD.",
		Example: "  sandbox run -- python3 -c 'print(6*7)'\n  sandbox run -it --image debian:stable -- bash",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 && f.spec.Image == "" && f.file == "" && f.state.name == "" && f.state.from == "" {
				return errNoCommand
			}
			if f.inBackground && !isBackgroundOwner() {
				return startBackgroundOwner(cmd.Context())
			}
			return f.run(cmd.Context(), args)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.SetInterspersed(false)
	f.sandboxFlags.register(flags)
	f.commandFlags.register(flags)
	flags.BoolVarP(&f.inBackground, "detach", "d", false, "run in the background, and print the sandbox's name")
	flags.StringArrayVarP(&f.ports, "publish", "p", nil,
		"forward `[ADDR:]HOSTPORT:PORT`, from loopback unless ADDR is given")
	flags.StringArrayVar(&f.lateSecrets, "late-secret", nil,
		"give the command the real value of `ENV`, and keep it out of all that is saved")
	flags.StringArrayVar(&f.lateSecretFiles, "late-secret-file", nil,
		"likewise, but in a file whose path the command finds in `ENV`")
	cmd.MarkFlagsMutuallyExclusive("detach", "json")
	return cmd
}

// run creates or resumes the sandbox, runs the command in it, and then delivers its changes and ends it.
func (f *runFlags) run(ctx context.Context, args []string) (err error) {
	spec, err := f.build()
	if err != nil {
		return err
	}
	f.alwaysCloses = f.inBackground // as in Docker, it ends with its command
	if f.terminal {
		spec.Require = append(spec.Require, provider.Terminals)
	}
	if len(f.ports) > 0 {
		spec.Require = append(spec.Require, provider.Ports)
	}
	ports, err := listen(ctx, f.ports)
	if err != nil {
		return err
	}
	defer ports.close()
	f.devContainer.publish(ctx, ports)

	standardError.timeout.Store(int64(f.timeout)) // for the messages that come before the command
	creating, signals := catchSignals(ctx)
	m, err := openManager(creating, f.providers)
	if err != nil {
		return f.workspace.failWithoutPatch(err)
	}
	defer func() {
		if closeErr := m.Close(); closeErr != nil {
			err = closeErr
		}
	}()
	sb, err := f.startSandbox(creating, m, spec)
	if creating.Err() != nil {
		err = signals.status()
	}
	if err != nil && sb != nil {
		if endErr := f.end(ctx, m, sb); endErr != nil {
			err = endErr
		}
	}
	if err != nil {
		return f.workspace.failWithoutPatch(err)
	}
	ports.serve(sb)

	result, err := f.execute(ctx, sb, args, signals)
	defer f.output.finish()
	status := f.report(sb, result, err, signals.status())
	failure := f.finish(ctx, m, sb, status == 0)
	if errors.Is(sb.Err(), sandbox.ErrOutOfMemory) && status == exitOutOfMemory {
		return status
	}
	return cmp.Or(failure, status)
}

// startSandbox creates or resumes the sandbox, and furnishes it. If only that fails, the
// sandbox is returned with the error, for the caller to end.
func (f *runFlags) startSandbox(ctx context.Context, m *sandbox.Manager, spec sandbox.Spec) (sandbox.Sandbox, error) {
	sb, err := f.createOrResume(ctx, m, spec)
	if err != nil {
		return nil, err
	}
	return sb, f.furnish(ctx, sb)
}

// execute runs the sandbox's main command, and waits for it.
func (f *runFlags) execute(
	ctx context.Context, sb sandbox.Sandbox, args []string, signals *caughtSignals,
) (sandbox.Result, error) {
	if len(args) == 0 {
		if args = sb.Info().Startup.Args(); len(args) == 0 {
			return sandbox.Result{}, errNoCommand
		}
	}
	cmd := sandbox.Cmd{Args: args, Label: mainLabel, Secrets: map[string]egress.Source{}}
	cmd.SecretFiles = f.lateSecretFiles
	cmd.Dir = f.devContainer.commandDir(sb)
	for _, name := range slices.Concat(f.lateSecrets, f.lateSecretFiles) {
		if _, set := os.LookupEnv(name); !set {
			return sandbox.Result{}, errors.New("--late-secret: give the name of an exported variable")
		}
		cmd.Secrets[name] = egress.Env(name)
	}
	if f.inBackground {
		return f.executeInBackground(ctx, sb, cmd, signals)
	}
	return f.commandFlags.execute(ctx, sb, cmd, signals)
}
