package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/process"
	"github.com/sandbox/sandbox/provider"
)

// A Cmd is a command to run in a sandbox.
type Cmd struct {
	// Args is the program and its arguments. No shell reads them. A program
	// without a slash is looked up in the guest's PATH.
	Args []string
	// Env is added to the sandbox's; Dir and User override the sandbox's.
	Env  map[string]string
	Dir  string
	User string

	// Secrets are variables whose real values this one command gets, for what cannot
	// go through the gateway. They are read at its start, and never stored. They mark
	// the sandbox: see [SnapshotOptions.EvenIfMarked].
	Secrets map[string]egress.Source
	// SecretFiles names those of Secrets that the command gets as files. The variable then holds a path, which cannot
	// be guessed. The file is in memory, and is removed when the command exits. It needs a Linux guest.
	SecretFiles []string

	// Stdin is copied to the command, which sees its end. If it is nil the
	// input is empty, unless OpenStdin is set. Nothing waits for a Read that
	// is still blocked when the command exits.
	Stdin io.Reader
	// OpenStdin keeps the input open for [Process.Input].
	OpenStdin bool

	// Stdout and Stderr get every byte as it comes, one write at a time; while
	// they are slow, the command waits. If a write fails, the command is
	// killed. A stream that is nil here is captured in the [Result].
	//
	// A writer that has stalled is given up on: 2 seconds into a write once the command
	// has been killed or the sandbox has ended, and within a quarter of a second once
	// Exec's context has ended. That Write may then outlast the command, and no other follows.
	Stdout, Stderr io.Writer
	// MaxCapture bounds each captured stream. The default is 1 MiB.
	MaxCapture int

	// Terminal, if set, runs the command on a terminal of that size. All its
	// output then comes on Stdout.
	Terminal *WindowSize
	// Timeout, if set, is when the command and all that it started are killed.
	Timeout time.Duration
	// Label is shown by [Sandbox.Processes].
	Label string
	// OnRestore, if set, is sent to the command in each sandbox that resumes this
	// one's memory, before anything else runs there: a cue to reseed its generators.
	OnRestore Signal

	// shell is set in a call to a [Shell].
	shell *provider.ShellCall
}

// AttachOptions are the streams for [Sandbox.Attach], as in [Cmd].
type AttachOptions struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	MaxCapture     int
	// Offset skips that much of the output, both streams together, or all that there is. See [Process.Offset].
	Offset int64

	_ [0]func() // so that it can gain fields of any type
}

// A Result is how a command ended, and what it wrote.
type Result struct {
	Exit
	// Stdout and Stderr hold the streams that were captured. Of one that was
	// too long they hold the start and the end, half and half.
	Stdout, Stderr []byte
	// StdoutDropped and StderrDropped count the bytes left out of the middle or,
	// for a stream that had a writer, those from the write that stalled to the end.
	StdoutDropped, StderrDropped int64
	// Duration runs from Start or Attach, by the host's clock.
	Duration time.Duration
}

const maxCommandLabel = 512 << 10

func (c Cmd) check() error {
	switch {
	case len(c.Args) == 0 || c.Args[0] == "":
		return errors.New("no program in Cmd.Args")
	case c.Timeout < 0:
		return fmt.Errorf("timeout %v is negative", c.Timeout)
	case c.OnRestore > 64:
		return fmt.Errorf("there is no signal %d", c.OnRestore)
	case c.MaxCapture < 0:
		return fmt.Errorf("Cmd.MaxCapture %d is negative", c.MaxCapture)
	case len(c.Label) > maxCommandLabel:
		return fmt.Errorf("%w: the label has more than %d KiB", ErrLimit, maxCommandLabel>>10)
	case len(c.Secrets) > gate.MaxCommandSecrets:
		return gate.ErrTooManySecrets
	case slices.ContainsFunc(c.SecretFiles, func(name string) bool { return c.Secrets[name] == nil }):
		return errors.New("a secret that is to be a file has no source")
	}
	return errors.Join(description.CheckArgs(c.Args), description.CheckText(c.Dir, c.User), description.CheckEnv(c.Env))
}

func (g *guest) runner() process.Runner {
	return process.Runner{Processes: g.instance.Processes(), Life: g.life, Require: g.require}
}

func (g *guest) Exec(ctx context.Context, cmd Cmd) (_ Result, err error) {
	ctx, end := g.begin(ctx, "exec")
	defer end(&err)
	p, err := g.startCommand(ctx, cmd)
	if err != nil {
		return Result{}, err
	}
	result, err := p.WaitOrKill(ctx)
	return Result(result), err
}

func (g *guest) Start(ctx context.Context, cmd Cmd) (_ *Process, err error) {
	ctx, end := g.begin(ctx, "start")
	defer end(&err)
	p, err := g.startCommand(ctx, cmd)
	if err != nil {
		return nil, err
	}
	return &Process{p}, nil
}

// startCommand starts a command, and connects its streams.
func (g *guest) startCommand(ctx context.Context, cmd Cmd) (*process.Process, error) {
	p, err := g.launch(ctx, cmd)
	if err != nil {
		return nil, err
	}
	p.Follow(process.Streams{
		Stdin: cmd.Stdin, KeepInputOpen: cmd.OpenStdin,
		Stdout: cmd.Stdout, Stderr: cmd.Stderr, MaxCapture: cmd.MaxCapture,
	})
	return p, nil
}

// launch checks a command, has the gate decide on it, and starts it. The caller must follow or relay the result.
func (g *guest) launch(ctx context.Context, cmd Cmd) (*process.Process, error) {
	if err := g.checkCommand(ctx, cmd); err != nil {
		return nil, err
	}
	if len(cmd.Secrets) > 0 && g.journal == nil {
		return nil, fmt.Errorf("%w: only a sandbox's owner can give a command secrets", errors.ErrUnsupported)
	}
	cmd.Args = slices.Clone(cmd.Args) // what runs must be what was decided on
	secrets, err := g.gate.ReadCommandSecrets(ctx, cmd.Secrets, cmd.Env)
	if err != nil {
		return nil, err
	}
	d := g.description.Get()
	env := description.Merged(description.Merged(d.ClaimEnv, g.gate.Env(ctx)), cmd.Env)
	receipt, err := g.gate.Pass(ctx, cmd.actions(d)...)
	if err != nil {
		return nil, err
	}
	if err := g.markIfAny(ctx, secrets); err != nil {
		return nil, receipt.Finish(err)
	}
	if err := g.life.Check(lifecycle.Work); err != nil { // the decision may have taken long
		return nil, receipt.Finish(err)
	}

	command := provider.Command{
		Args: cmd.Args, Env: description.Merged(env, secrets), Dir: cmd.Dir, User: cmd.User,
		Input: cmd.Stdin != nil || cmd.OpenStdin, Label: cmd.Label, OnRestore: cmd.OnRestore, Shell: cmd.shell,
		SecretFiles: slices.Compact(slices.Sorted(slices.Values(cmd.SecretFiles))),
	}
	if cmd.Terminal != nil {
		command.Terminal = new(*cmd.Terminal)
	}
	if g.journal == nil || d.Settings.Outlive > 0 { // the command may outlast this process
		command.Timeout = cmd.Timeout
	}
	g.refreshTerms() // for what the log now masks
	p, err := g.runner().Start(ctx, command, cmd.Timeout, receipt)
	if cmd.Timeout > 0 {
		g.refreshTerms()
	}
	return p, err
}

func (g *guest) refreshTerms() {
	if g.journal != nil {
		g.journal.RefreshTerms()
	}
}

// checkCommand refuses a command that makes no sense, that the engine cannot run, or that comes too late.
func (g *guest) checkCommand(ctx context.Context, cmd Cmd) error {
	if err := cmd.check(); err != nil {
		return errs.Invalid("command", err)
	}
	if cmd.Terminal != nil {
		if err := g.require(provider.Terminals); err != nil {
			return err
		}
	}
	if err := g.checkAs(cmd.User, lifecycle.Work); err != nil {
		return err
	}
	return ctx.Err()
}

// actions describes the command for the gate, after the use of its secrets if it has any.
func (c Cmd) actions(d description.Sandbox) []audit.Action {
	run := audit.Action{Kind: audit.Command, Args: c.Args, Env: slices.Sorted(maps.Keys(c.Env)), User: c.User}
	if c.shell != nil {
		run.Op, run.Target = "shell", c.shell.Name
	} else if c.Dir != "" {
		run.Dir = d.Abs(c.Dir)
	}
	if len(c.Secrets) == 0 {
		return []audit.Action{run}
	}
	use := audit.Action{Kind: audit.Secret, Args: c.Args[:1], Secrets: slices.Sorted(maps.Keys(c.Secrets))}
	return []audit.Action{use, run}
}

// markIfAny notes, durably, that the values of a command's secrets are about to enter the guest.
func (g *guest) markIfAny(ctx context.Context, secrets map[string]string) error {
	if len(secrets) == 0 {
		return nil
	}
	return g.life.Exclusive(ctx, lifecycle.Work, func(context.Context) error {
		return g.gate.AddCommandSecrets(secrets, g.journal.WriteJournal)
	})
}

func (g *guest) Attach(ctx context.Context, id ProcessID, opts AttachOptions) (*Process, error) {
	if opts.MaxCapture < 0 || opts.Offset < 0 {
		return nil, errs.Invalidf("options", "MaxCapture and Offset cannot be negative")
	}
	p, err := g.attach(ctx, id, opts.Offset)
	if err != nil {
		return nil, err
	}
	p.Follow(process.Streams{Stdin: opts.Stdin, Stdout: opts.Stdout, Stderr: opts.Stderr, MaxCapture: opts.MaxCapture})
	return &Process{p}, nil
}

// attach is like launch, for a command that was started before.
func (g *guest) attach(ctx context.Context, id ProcessID, offset int64) (*process.Process, error) {
	defer g.life.Use()()
	if err := g.life.Check(lifecycle.Read); err != nil {
		return nil, err
	}
	receipt, err := g.gate.Pass(ctx, audit.Action{Kind: audit.Command, Op: "attach", Process: uint64(id)})
	if err != nil {
		return nil, err
	}
	return g.runner().Attach(ctx, id, offset, receipt)
}

func (g *guest) Processes(ctx context.Context) ([]ProcessInfo, error) {
	defer g.life.Use()()
	if err := g.life.Check(lifecycle.Read); err != nil {
		return nil, err
	}
	list, err := g.instance.Processes().List(ctx)
	return list, g.life.Explain(err)
}

// A Process is a view of a running command.
type Process struct{ view processView }

// A processView is what a [Process] needs of a running command.
type processView interface {
	Await() (process.Result, error)
	ID() ProcessID
	PID() int
	Offset() int64
	Wait(context.Context) (process.Result, error)
	Detach()
	Input(context.Context, []byte) error
	CloseInput(context.Context) error
	Signal(context.Context, Signal) error
	Resize(context.Context, WindowSize) error
	Kill(context.Context) error
}

// ID is what [Sandbox.Attach] takes.
func (p *Process) ID() ProcessID { return p.view.ID() }

// PID is the guest's own number for the process, on engines that have them.
func (p *Process) PID() int { return p.view.PID() }

// Offset is where in the output, both streams together, what has been delivered ends.
func (p *Process) Offset() int64 { return p.view.Offset() }

// Wait returns the result once the command has exited and its output has been
// delivered. If ctx ends first, the command goes on running.
func (p *Process) Wait(ctx context.Context) (Result, error) {
	result, err := p.view.Wait(ctx)
	return Result(result), err
}

// Detach stops following the command and leaves it running, with its timeout.
// It does not wait for a stalled write, which [Process.Offset] then does not count.
func (p *Process) Detach() { p.view.Detach() }

// Input writes to the command's standard input, which [Cmd.OpenStdin] keeps open.
func (p *Process) Input(ctx context.Context, data []byte) error { return p.view.Input(ctx, data) }

// CloseInput shows the command the end of its input.
func (p *Process) CloseInput(ctx context.Context) error { return p.view.CloseInput(ctx) }

// Signal sends a signal to the command. If a signal ends one that was sent SIGHUP,
// the rest of its process group gets SIGHUP too, as when a terminal closes.
func (p *Process) Signal(ctx context.Context, sig Signal) error { return p.view.Signal(ctx, sig) }

// Resize changes the size of the command's terminal.
func (p *Process) Resize(ctx context.Context, size WindowSize) error { return p.view.Resize(ctx, size) }

// Kill ends the command and all that it started. It is not an error if the
// command has exited already. If the guest does not comply within
// [Config.KillGrace], the host ends the sandbox, even after ctx has ended.
func (p *Process) Kill(ctx context.Context) error { return p.view.Kill(ctx) }
