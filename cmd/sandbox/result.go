package main

import (
	"cmp"
	"errors"
	"syscall"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/stall"
)

// A jsonResult is what `sandbox run --json` prints.
type jsonResult struct {
	sandbox.Exit
	Stdout        string       `json:"stdout"`
	Stderr        string       `json:"stderr"`
	StdoutDropped int64        `json:"stdoutDropped,omitzero"`
	StderrDropped int64        `json:"stderrDropped,omitzero"`
	Seconds       float64      `json:"seconds"`
	Sandbox       sandbox.Info `json:"sandbox"`
}

func printResult(sb sandbox.Guest, r sandbox.Result) error {
	return printJSON(standardOutput, jsonResult{
		r.Exit, string(r.Stdout), string(r.Stderr), r.StdoutDropped, r.StderrDropped, r.Duration.Seconds(), sb.Info(),
	})
}

// exitOutOfMemory is the status of a command that SIGKILL ended, which is how a kernel frees memory.
const exitOutOfMemory = 128 + exitStatus(sandbox.SIGKILL)

// report tells the user how the command ended, given what execute returned, and returns the program's exit
// status. signalled is the status for a signal that the program has caught, or 0.
func (f *commandFlags) report(sb sandbox.Guest, r sandbox.Result, err error, signalled exitStatus) exitStatus {
	hasStalled := errors.Is(err, stall.ErrStalled) || !f.asJSON && r.StdoutDropped+r.StderrDropped > 0
	if hasStalled {
		tell("the end of the output is dropped, since its reader has stalled")
	}
	switch {
	case errors.Is(err, sandbox.ErrOutOfMemory):
		tell("%s", forUser(err.Error()))
		r.Exit = sandbox.Exit{ExitCode: int(exitOutOfMemory), Signal: sandbox.SIGKILL, OutOfMemory: true}
	case errors.Is(err, sandbox.ErrStopped):
		tell("the sandbox was stopped")
		return 128 + exitStatus(sandbox.SIGTERM)
	case errors.Is(err, syscall.EPIPE):
		return exitStatus(128 + syscall.SIGPIPE)
	case errors.Is(err, sandbox.ErrDead):
		failure := tellFailure(err)
		hasStarted := r.Duration > 0
		if f.asJSON && hasStarted {
			_ = tellFailure(printResult(sb, r)) // nothing else has what the command printed
		}
		return cmp.Or(signalled, failure) // a service manager that signals this program signals the engine too
	case hasStalled && signalled != 0 && !r.TimedOut:
		return signalled
	case hasStalled:
		r.TimedOut = true // without a signal, only --timeout gives up on a reader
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
