package main

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/specfile"
)

// commandFlags say how a command is joined to the program's own streams. They are flags of run and exec.
type commandFlags struct {
	interactive, terminal, asJSON bool
	timeout                       specfile.Duration
}

func (f *commandFlags) register(flags *pflag.FlagSet) {
	flags.BoolVarP(&f.interactive, "interactive", "i", false, "pass standard input on")
	flags.BoolVarP(&f.terminal, "tty", "t", false, "run on a terminal")
	flags.Var(textFlag{&f.timeout}, "timeout", "kill the command after this `TIME`, such as 30s")
	flags.BoolVar(&f.asJSON, "json", false, "capture the output, and print the result as JSON")
}

// apply gives cmd its timeout and its terminal.
func (f *commandFlags) apply(cmd *sandbox.Cmd) {
	cmd.Timeout = time.Duration(f.timeout)
	if f.terminal {
		cmd.Terminal = new(terminalSize())
	}
}

// execute runs cmd with the program's streams and signals, and waits for it.
func (f *commandFlags) execute(
	ctx context.Context, guest sandbox.Guest, cmd sandbox.Cmd, signals *caughtSignals,
) (sandbox.Result, error) {
	f.apply(&cmd)
	if cmd.Timeout > 0 {
		time.AfterFunc(cmd.Timeout, giveUpOnSlowReaders)
	}
	return f.follow(ctx, guest, signals, func(streams sandbox.AttachOptions) (*sandbox.Process, error) {
		cmd.Stdin, cmd.Stdout, cmd.Stderr = streams.Stdin, streams.Stdout, streams.Stderr
		return guest.Start(ctx, cmd)
	})
}

// follow calls start with the program's streams, passes signals and resizes on to its process, and waits for that.
func (f *commandFlags) follow(
	ctx context.Context, guest sandbox.Guest, signals *caughtSignals,
	start func(sandbox.AttachOptions) (*sandbox.Process, error),
) (sandbox.Result, error) {
	running, stop := context.WithCancel(ctx)
	defer stop()
	terminal := watchTerminals()
	var streams sandbox.AttachOptions
	if f.interactive {
		streams.Stdin = terminalReader{terminal, running.Done()}
	}
	if !f.asJSON {
		streams.Stdout = terminalWriter{standardOutput, terminal}
		streams.Stderr = terminalWriter{standardError, terminal}
	}
	if f.terminal && f.interactive {
		restore := makeRaw(os.Stdin)
		defer restore()
	}
	p, err := start(streams)
	if err != nil {
		return sandbox.Result{}, err
	}
	go signals.forward(running, p, terminal)
	if f.terminal {
		go forwardResizes(running, p)
	}
	return await(running, guest, p)
}

// await waits for p, unless its sandbox is held.
func await(ctx context.Context, guest sandbox.Guest, p *sandbox.Process) (sandbox.Result, error) {
	waiting, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	go watchSandbox(waiting, guest, giveUp)
	result, err := p.Wait(waiting)
	if errors.Is(err, context.Canceled) {
		err = context.Cause(waiting)
	}
	return result, err
}

var errHeld = errors.New("the sandbox has been stopped, and could not be saved")

// watchSandbox keeps the program from waiting for stalled readers once the sandbox has died. If the sandbox is
// held (see [sandbox.Info]), watchSandbox calls giveUp, since the command would then stand still for
// [sandbox.Config.UnsavedGrace].
func watchSandbox(ctx context.Context, sb sandbox.Guest, giveUp func(error)) {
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
			giveUp(errHeld)
			return
		}
	}
	if errors.Is(sb.Err(), sandbox.ErrDead) {
		giveUpOnStalledReaders()
	}
}
