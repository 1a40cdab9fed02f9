package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/specfile"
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

var forwarded = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}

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

	signals := make(chan os.Signal, 4)
	signal.Notify(signals, forwarded...)
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // so that a closed pipe is an error, and we clean up
	creating, created := signal.NotifyContext(ctx, forwarded...)
	defer created()
	m, err := openManager(creating)
	if err != nil {
		return err
	}
	defer func() {
		if closeErr := m.Close(); closeErr != nil {
			err = closeErr
		}
	}()
	sb, err := createOrResume(creating, m, spec, f.workspace.dir != "")
	if err == nil {
		defer func() { err = cmp.Or(f.end(ctx, m, sb), err) }()
		err = f.workspace.mount(creating, sb)
	}
	if creating.Err() != nil {
		return exitStatus(128 + guestSignal(<-signals))
	}
	if err != nil {
		return err
	}
	forwards.serve(sb)

	result, err := f.execute(ctx, sb, args, signals)
	if errors.Is(err, syscall.EPIPE) {
		return exitStatus(128 + syscall.SIGPIPE)
	}
	if err != nil {
		return err
	}
	status := f.report(sb, result)
	return cmp.Or(f.workspace.takeOut(ctx, sb, result), status)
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

func (f *runFlags) execute(ctx context.Context, sb sandbox.Sandbox, args []string, signals <-chan os.Signal) (sandbox.Result, error) {
	cmd := sandbox.Cmd{Args: args, Timeout: time.Duration(f.timeout), Secrets: map[string]egress.Source{}}
	for _, name := range f.lateSecrets {
		if _, set := os.LookupEnv(name); !set {
			return sandbox.Result{}, errors.New("--late-secret: give the name of an exported variable")
		}
		cmd.Secrets[name] = egress.Env(name)
	}
	if f.interactive {
		cmd.Stdin = os.Stdin
	}
	if !f.asJSON {
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	}
	if f.terminal {
		cmd.Terminal = new(terminalSize())
		if f.interactive {
			defer makeRaw(os.Stdin)()
		}
	}
	p, err := sb.Start(ctx, cmd)
	if err != nil {
		return sandbox.Result{}, err
	}
	running, stop := context.WithCancel(ctx)
	defer stop()
	go forwardSignals(running, p, signals)
	if f.terminal {
		go forwardResizes(running, p)
	}
	return p.Wait(ctx)
}

// These have the same numbers on every system.
func guestSignal(sig os.Signal) sandbox.Signal { return sandbox.Signal(sig.(syscall.Signal)) }

// forwardSignals passes the first signal on, and takes any later one for an order to kill.
func forwardSignals(ctx context.Context, p *sandbox.Process, signals <-chan os.Signal) {
	for first := true; ; first = false {
		select {
		case <-ctx.Done():
			return
		case sig := <-signals:
			go func() {
				if !first || p.Signal(ctx, guestSignal(sig)) != nil {
					_ = p.Kill(ctx) // Wait reports the outcome
				}
			}()
		}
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

func (f *runFlags) report(sb sandbox.Sandbox, r sandbox.Result) error {
	switch {
	case f.asJSON:
		err := printJSON(os.Stdout, jsonResult{
			r.Exit, string(r.Stdout), string(r.Stderr), r.StdoutDropped, r.StderrDropped, r.Duration.Seconds(), sb.Info(),
		})
		if err != nil {
			return err
		}
	case r.TimedOut:
		fmt.Fprintf(os.Stderr, "sandbox: timed out after %v\n", time.Duration(f.timeout))
	case r.OutOfMemory:
		fmt.Fprintf(os.Stderr, "sandbox: out of memory; the limit is %.0f MiB, and --memory sets it\n", mebibytes(sb.Info().Limits.Memory))
	}
	if r.TimedOut {
		return exitStatus(exitTimedOut)
	}
	return exitStatus(r.ExitCode)
}
