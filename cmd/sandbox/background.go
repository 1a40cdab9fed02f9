package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/background"
)

// `sandbox run -d` runs the same command line again, in a process that has left the terminal. That process is the
// background owner. It prints the sandbox's name once the command runs, and then lets go of its streams.

// backgroundVariable tells the background owner that it is one.
const backgroundVariable = "SANDBOX_IS_BACKGROUND_OWNER"

// recordedLabel takes the place of mainLabel for a command whose output goes to an outputFile.
const recordedLabel = "main command, in the background"

// visitorsGrace lets `sandbox attach` get the end of the output, before the sandbox ends.
const visitorsGrace = 100 * time.Millisecond

var isBackgroundOwner = sync.OnceValue(func() bool {
	defer os.Unsetenv(backgroundVariable) // it is not for the programs that this one starts
	return os.Getenv(backgroundVariable) != ""
})

// startBackgroundOwner returns once the command runs, or with the status of an owner that has failed.
func startBackgroundOwner(ctx context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	owner := &exec.Cmd{
		Path: self, Args: os.Args, Env: append(os.Environ(), backgroundVariable+"=1"), SysProcAttr: background.Attributes(),
	}
	stdout, outErr := owner.StdoutPipe()
	stderr, errErr := owner.StderrPipe()
	if err := errors.Join(outErr, errErr); err != nil {
		return err
	}
	interrupted, _ := catchSignals(ctx)
	if err := owner.Start(); err != nil {
		return err
	}
	defer context.AfterFunc(interrupted, func() { _ = owner.Process.Signal(os.Interrupt) })() // it may have ended

	var messages sync.WaitGroup
	messages.Go(func() { _, _ = io.Copy(standardError, stderr) }) // any error is the end
	name, _ := io.ReadAll(stdout)
	messages.Wait()
	if len(name) > 0 {
		_, err := standardOutput.Write(name)
		return err
	}
	_ = owner.Wait() // its status says how it went
	if status := owner.ProcessState.ExitCode(); status > 0 {
		return exitStatus(status)
	}
	return fmt.Errorf("the sandbox's owner ended with %v", owner.ProcessState)
}

// executeInBackground is execute in the background owner.
func (f *runFlags) executeInBackground(
	ctx context.Context, sb sandbox.Sandbox, cmd sandbox.Cmd, signals *caughtSignals,
) (sandbox.Result, error) {
	info := sb.Info()
	name := cmp.Or(info.Name, info.ID)
	output, err := createOutput(name, info.Name == "")
	if err != nil {
		return sandbox.Result{}, err
	}
	f.output = output
	f.apply(&cmd)
	cmd.OpenStdin = f.interactive
	cmd.Stdout, cmd.Stderr = io.Discard, io.Discard
	if len(cmd.Secrets) == 0 { // otherwise the output may hold one, and stays in the guest's memory
		cmd.Label = recordedLabel
		cmd.Stdout, cmd.Stderr = output.stream(false), output.stream(true)
	}
	p, err := sb.Start(ctx, cmd)
	if err != nil {
		return sandbox.Result{}, err
	}
	fmt.Fprintln(standardOutput, name)
	standardError.redirect(output.stream(true))
	if err := background.ReleaseStreams(); err != nil {
		return sandbox.Result{}, err
	}

	running, stop := context.WithCancel(ctx)
	defer stop()
	go signals.forward(running, p, watchTerminals())
	defer time.Sleep(visitorsGrace)
	return await(running, sb, p)
}
