package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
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

func (c Cmd) check() error {
	switch {
	case len(c.Args) == 0 || c.Args[0] == "":
		return errors.New("no program in Args")
	case c.Timeout < 0:
		return fmt.Errorf("timeout %v is negative", c.Timeout)
	case c.OnRestore > 64:
		return fmt.Errorf("there is no signal %d", c.OnRestore)
	case c.MaxCapture < 0:
		return fmt.Errorf("MaxCapture %d is negative", c.MaxCapture)
	case len(c.Label) > maxCommandLabel:
		return fmt.Errorf("%w: the label has more than %d KiB", ErrLimit, maxCommandLabel>>10)
	case len(c.Secrets) > maxLateValues:
		return errTooManySecrets
	}
	return errors.Join(checkArgs(c.Args), checkText(c.Dir, c.User), checkEnv(c.Env))
}

func (b *box) Exec(ctx context.Context, cmd Cmd) (_ Result, err error) {
	ctx, done := b.begin(ctx, "exec")
	defer done(&err)
	p, err := b.start(ctx, cmd)
	if err != nil {
		return Result{}, err
	}
	select {
	case <-p.done:
		return p.result, p.err
	case <-ctx.Done():
	}
	timedOut := errors.Is(ctx.Err(), context.DeadlineExceeded)
	p.output.LimitAll()
	killErr := p.kill(timedOut)
	<-p.done
	if errors.Is(killErr, ErrNoProcess) && !p.output.HasStalled() {
		return p.result, p.err // it had finished in time
	}
	return p.result, errors.Join(ctx.Err(), p.err)
}

func (b *box) Start(ctx context.Context, cmd Cmd) (_ *Process, err error) {
	ctx, done := b.begin(ctx, "start")
	defer done(&err)
	return b.start(ctx, cmd)
}

func (b *box) start(ctx context.Context, cmd Cmd) (*Process, error) {
	if err := cmd.check(); err != nil {
		return nil, invalid("command", err)
	}
	command := provider.Command{
		Args: slices.Clone(cmd.Args), Env: b.envOver(cmd.Env), Dir: cmd.Dir, User: cmd.User,
		Input: cmd.Stdin != nil || cmd.OpenStdin, Label: cmd.Label, OnRestore: cmd.OnRestore,
	}
	if cmd.Terminal != nil {
		if err := b.require(provider.Terminals); err != nil {
			return nil, err
		}
		command.Terminal = new(*cmd.Terminal)
	}
	if err := cmp.Or(b.requireUser(cmd.User), b.takesWork(), ctx.Err()); err != nil {
		return nil, err
	}

	b.hideCommandEnv(cmd.Env)
	secrets, err := b.readLate(ctx, cmd.Secrets)
	if err != nil {
		return nil, err
	}
	receipt, err := b.pass(ctx, b.actionsOf(cmd, command.Args)...)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(b.mark(ctx, secrets), b.takesWork()); err != nil { // the decision may have taken long
		return nil, receipt.ends(err)
	}
	if len(secrets) > 0 {
		command.Env = merged(command.Env, secrets)
	}

	began := time.Now()
	id, output, err := b.launch(ctx, command, cmd.Timeout)
	if err != nil {
		return nil, receipt.ends(b.explain(err))
	}
	p := b.newProcess(id, began, receipt, AttachOptions{Stdin: cmd.Stdin, Stdout: cmd.Stdout, Stderr: cmd.Stderr, MaxCapture: cmd.MaxCapture})
	if cmd.Timeout > 0 {
		p.stopTimer = b.killAfter(id, cmd.Timeout-time.Since(began), func() { _ = p.kill(true) }) // Wait reports it
	}
	p.follow(output, !cmd.OpenStdin)
	return p, nil
}

func (b *box) actionsOf(cmd Cmd, args []string) []audit.Action {
	run := audit.Action{Kind: audit.Command, Args: args, Env: slices.Sorted(maps.Keys(cmd.Env)), User: cmd.User}
	if cmd.Dir != "" {
		run.Dir = b.abs(cmd.Dir)
	}
	if len(cmd.Secrets) == 0 {
		return []audit.Action{run}
	}
	return []audit.Action{{Kind: audit.Secret, Args: args[:1], Secrets: slices.Sorted(maps.Keys(cmd.Secrets))}, run}
}

// launch waits for the guest's answer even after ctx ends or the timeout passes,
// because only the answer says what there is to kill.
func (b *box) launch(ctx context.Context, cmd provider.Command, timeout time.Duration) (ProcessID, provider.Output, error) {
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	waiting, answered := context.WithCancel(context.Background())
	defer answered()
	defer context.AfterFunc(ctx, func() {
		if b.outlastsGrace(waiting) {
			b.destroy(errors.New("it did not answer a request to start a command"))
		}
	})()
	return b.instance.Processes().Start(context.WithoutCancel(ctx), cmd)
}

func (b *box) Attach(ctx context.Context, id ProcessID, opts AttachOptions) (*Process, error) {
	defer b.use()()
	if opts.MaxCapture < 0 || opts.Offset < 0 {
		return nil, invalid("options", errors.New("MaxCapture and Offset cannot be negative"))
	}
	if err := b.Err(); err != nil {
		return nil, err
	}
	receipt, err := b.pass(ctx, audit.Action{Kind: audit.Command, Op: "attach", Process: uint64(id)})
	if err != nil {
		return nil, err
	}
	output, err := b.instance.Processes().Attach(ctx, id, opts.Offset)
	if err != nil {
		return nil, receipt.ends(fmt.Errorf("attach to process %d: %w", id, b.explain(err)))
	}
	p := b.newProcess(id, time.Now(), receipt, opts)
	p.follow(output, true)
	return p, nil
}

func (b *box) Processes(ctx context.Context) ([]ProcessInfo, error) {
	defer b.use()()
	if err := b.Err(); err != nil {
		return nil, err
	}
	list, err := b.instance.Processes().List(ctx)
	return list, b.explain(err)
}
