package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/sys/stall"
	"github.com/sandbox/sandbox/internal/text/specfile"
	"github.com/sandbox/sandbox/provider"
)

// sandboxFlags are those of a command that has one sandbox from its start to its end.
type sandboxFlags struct {
	specFlags
	workspace workspaceFlags
	bundle    string
}

func (f *sandboxFlags) register(flags *pflag.FlagSet) {
	f.specFlags.register(flags)
	f.workspace.register(flags)
	flags.StringVar(&f.bundle, "audit-bundle", "", "write the signed record to `FILE` at the end")
}

func (f *sandboxFlags) build() (sandbox.Spec, error) {
	spec, err := f.specFlags.build()
	if err == nil {
		err = cmp.Or(f.workspace.addTo(&spec), checkOutput("--audit-bundle", f.bundle))
	}
	return spec, err
}

type runFlags struct {
	sandboxFlags
	interactive, terminal, asJSON bool
	timeout                       specfile.Duration
	ports, lateSecrets            []string
}

func runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use: "run [flags] -- CMD [ARG...]", Short: "Run a command in a new sandbox", DisableFlagsInUseLine: true,
		Long: "Run a command in a new sandbox, and exit with its status: 124 on a timeout, 125 if the\n" +
			"sandbox itself failed, 126 if it cannot be run, 127 if it is not found, 128+n on a signal.",
		Example: "  sandbox run -- python3 -c 'print(6*7)'\n  sandbox run -it --image debian:stable -- bash",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("no command; use `sandbox run [flags] -- CMD [ARG...]`")
			}
			return f.run(cmd.Context(), args)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.SetInterspersed(false)
	f.register(flags)
	flags.BoolVarP(&f.interactive, "interactive", "i", false, "pass standard input on")
	flags.BoolVarP(&f.terminal, "tty", "t", false, "run on a terminal")
	flags.Var(text{&f.timeout}, "timeout", "kill the command after this `TIME`, such as 30s")
	flags.StringArrayVarP(&f.ports, "publish", "p", nil, "forward `[ADDR:]HOSTPORT:PORT`, from loopback unless ADDR is given")
	flags.StringArrayVar(&f.lateSecrets, "late-secret", nil, "give the command the real value of `ENV`, and keep it out of all that is saved")
	flags.BoolVar(&f.asJSON, "json", false, "capture the output, and print the result as JSON")
	return cmd
}

func (f *runFlags) run(ctx context.Context, args []string) (err error) {
	spec, err := f.build()
	if err != nil {
		return err
	}
	if f.terminal {
		spec.Require = append(spec.Require, provider.Terminals)
	}
	if len(f.ports) > 0 {
		spec.Require = append(spec.Require, provider.Ports)
	}
	forwards, err := listen(ctx, f.ports)
	if err != nil {
		return err
	}
	defer forwards.close()

	standardError.timeout.Store(int64(f.timeout)) // for the messages that come before the command
	creating, signals := catchSignals(ctx)
	m, err := openManager(creating)
	if err != nil {
		return f.workspace.withoutPatch(err)
	}
	defer func() {
		if closeErr := m.Close(); closeErr != nil {
			err = closeErr
		}
	}()
	sb, err := createOrResume(creating, m, spec, f.workspace.dir != "")
	if err == nil {
		tellLosses(sb.Info().Losses)
		err = f.workspace.mount(creating, sb)
	}
	if creating.Err() != nil {
		err = signals.status()
	}
	if err != nil && sb != nil {
		err = cmp.Or(f.end(ctx, m, sb), err)
	}
	if err != nil {
		return f.workspace.withoutPatch(err)
	}
	forwards.serve(sb)

	result, err := f.execute(ctx, sb, args, signals)
	status := f.report(sb, result, err, signals.status())
	failure := f.finish(ctx, m, sb, status == 0)
	if errors.Is(sb.Err(), sandbox.ErrOutOfMemory) && status == exitOutOfMemory {
		return status
	}
	return cmp.Or(failure, status)
}

// finish delivers or keeps the workspace's changes, and ends the sandbox. It tells the user
// of each failure, and returns exitFailed if there was any.
func (f *sandboxFlags) finish(ctx context.Context, m *sandbox.Manager, sb sandbox.Sandbox, mayApply bool, earlierLogs ...string) exitStatus {
	out := f.workspace.takeOut(ctx, sb, mayApply)
	endErr := f.end(ctx, m, sb, earlierLogs...)
	if closeErr := sb.Close(); closeErr != nil && errors.Is(out.err, closeErr) {
		out.err = errors.New("the changes are not delivered, since the last save lacks something") // endErr says what
	}
	status := tellFailure(errors.Join(out.err, endErr))
	return cmp.Or(tellFailure(f.workspace.tellWhereWorkIs(ctx, m, sb, out)), status)
}

// end closes the sandbox first, so that its bundle says how it ended. The logs from
// before its rollbacks get numbered bundles beside that one.
func (f *sandboxFlags) end(ctx context.Context, m *sandbox.Manager, sb sandbox.Sandbox, earlierLogs ...string) error {
	closeErr := sb.Close()
	if f.bundle == "" {
		return closeErr
	}
	logs, err := m.Audit()
	if err != nil {
		return errors.Join(closeErr, err)
	}
	export := func(log, path string) error {
		return writeOutput(path, func(w io.Writer) error { return logs.Export(ctx, log, w) })
	}
	for i, log := range earlierLogs {
		err = errors.Join(err, export(log, fmt.Sprint(f.bundle, ".", i+1)))
	}
	return errors.Join(closeErr, err, export(sb.Info().Log, f.bundle))
}

func (f *runFlags) execute(ctx context.Context, sb sandbox.Sandbox, args []string, signals *caughtSignals) (sandbox.Result, error) {
	cmd := sandbox.Cmd{Args: args, Timeout: time.Duration(f.timeout), Secrets: map[string]egress.Source{}}
	for _, name := range f.lateSecrets {
		if _, set := os.LookupEnv(name); !set {
			return sandbox.Result{}, errors.New("--late-secret: give the name of an exported variable")
		}
		cmd.Secrets[name] = egress.Env(name)
	}
	running, stop := context.WithCancel(ctx)
	defer stop()
	terminal := watchTerminals()
	if f.interactive {
		cmd.Stdin = terminalReader{terminal, running.Done()}
	}
	if !f.asJSON {
		cmd.Stdout, cmd.Stderr = terminalWriter{standardOutput, terminal}, terminalWriter{standardError, terminal}
	}
	if f.terminal {
		cmd.Terminal = new(terminalSize())
		if f.interactive {
			defer makeRaw(os.Stdin)()
		}
	}
	if cmd.Timeout > 0 {
		time.AfterFunc(cmd.Timeout, giveUpOnSlowReaders)
	}
	p, err := sb.Start(ctx, cmd)
	if err != nil {
		return sandbox.Result{}, err
	}
	go signals.forward(running, p, terminal)
	if f.terminal {
		go forwardResizes(running, p)
	}
	waiting, giveUp := context.WithCancelCause(running)
	defer giveUp(nil)
	go watchSandbox(waiting, sb, giveUp)
	result, err := p.Wait(waiting)
	if errors.Is(err, context.Canceled) {
		err = context.Cause(waiting)
	}
	return result, err
}

var errHeld = errors.New("the sandbox has been stopped, and could not be saved")

// watchSandbox keeps the program from waiting for its readers once the sandbox has died, and calls
// held if the sandbox is held, since its command then stands still for Config.UnsavedGrace.
func watchSandbox(ctx context.Context, sb sandbox.Sandbox, held func(error)) {
	ticker := time.NewTicker(250 * time.Millisecond)
	defer ticker.Stop()
	for isRunning := true; isRunning && sb.Err() == nil; {
		select {
		case <-ctx.Done():
			isRunning = false
		case <-ticker.C:
		}
		if sb.Info().Held {
			giveUpOnStalledReaders()
			held(errHeld)
			return
		}
	}
	if errors.Is(sb.Err(), sandbox.ErrDead) {
		giveUpOnStalledReaders()
	}
}

type jsonResult struct {
	sandbox.Exit
	Stdout        string       `json:"stdout"`
	Stderr        string       `json:"stderr"`
	StdoutDropped int64        `json:"stdoutDropped,omitzero"`
	StderrDropped int64        `json:"stderrDropped,omitzero"`
	Seconds       float64      `json:"seconds"`
	Sandbox       sandbox.Info `json:"sandbox"`
}

func printResult(sb sandbox.Sandbox, r sandbox.Result) error {
	return printJSON(standardOutput, jsonResult{
		r.Exit, string(r.Stdout), string(r.Stderr), r.StdoutDropped, r.StderrDropped, r.Duration.Seconds(), sb.Info(),
	})
}

// exitOutOfMemory is the status of a command that SIGKILL ended, which is how a kernel frees memory.
const exitOutOfMemory = 128 + exitStatus(sandbox.SIGKILL)

// report tells the user how the command ended, given what execute returned, and returns the status
// for that. The status of a signal that the program has got, or else 0, is signalled.
func (f *runFlags) report(sb sandbox.Sandbox, r sandbox.Result, err error, signalled exitStatus) exitStatus {
	hasStalled := errors.Is(err, stall.ErrStalled) || !f.asJSON && r.StdoutDropped+r.StderrDropped > 0
	if hasStalled {
		tell("the end of the output is dropped, since its reader has stalled")
	}
	switch {
	case errors.Is(err, sandbox.ErrOutOfMemory):
		tell("%v", err)
		r.Exit = sandbox.Exit{ExitCode: int(exitOutOfMemory), Signal: sandbox.SIGKILL, OutOfMemory: true}
	case errors.Is(err, syscall.EPIPE):
		return exitStatus(128 + syscall.SIGPIPE)
	case errors.Is(err, sandbox.ErrDead):
		status := cmp.Or(signalled, tellFailure(err)) // a service manager signals the engine too
		if hasStarted := r.Duration > 0; f.asJSON && hasStarted {
			tellFailure(printResult(sb, r)) // nothing else has what the command printed
		}
		return status
	case hasStalled && signalled != 0 && !r.TimedOut:
		return signalled
	case hasStalled:
		r.TimedOut = true // nothing else gives up on a reader
	case err != nil:
		return tellFailure(err)
	}

	switch {
	case f.asJSON:
		err = printResult(sb, r)
		if errors.Is(err, stall.ErrStalled) {
			tell("the result is dropped, since its reader has stalled")
			return cmp.Or(signalled, exitTimedOut)
		}
		if err != nil {
			return tellFailure(err)
		}
	case r.TimedOut:
		tell("timed out after %v", time.Duration(f.timeout))
	case r.OutOfMemory:
		tell("out of memory; the limit is %.0f MiB, and --memory sets it", mebibytes(sb.Info().Limits.Memory))
	}
	if r.TimedOut {
		return exitTimedOut
	}
	return exitStatus(r.ExitCode)
}
