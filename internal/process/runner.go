// Package process runs commands in a guest on a caller's behalf: it connects the caller's streams, applies
// timeouts, and ends the whole sandbox if the guest does not kill a command when it is told to.
package process

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/provider"
)

// A Runner starts and joins the commands of one sandbox. The gate has passed them already.
type Runner struct {
	Processes provider.Processes
	Life      *lifecycle.Machine
	// Require fails unless the engine has a feature.
	Require func(provider.Feature) error
}

// Streams are the caller's ends of a command's input and output.
type Streams struct {
	Stdin io.Reader
	// KeepInputOpen leaves the command's input open at the end of Stdin.
	KeepInputOpen bool
	// Stdout and Stderr are captured if they are nil, up to MaxCapture bytes each.
	Stdout, Stderr io.Writer
	MaxCapture     int
}

// Start starts a command, which is killed after timeout unless that is zero. The outcome goes on the receipt.
// The caller must call [Process.Follow] or [Process.Relay].
func (r Runner) Start(
	ctx context.Context, cmd provider.Command, timeout time.Duration, receipt *gate.Receipt,
) (*Process, error) {
	began := time.Now()
	id, output, err := r.launch(ctx, cmd, timeout)
	if err != nil {
		return nil, receipt.Finish(r.Life.Explain(err))
	}
	p := r.newProcess(id, output, began, receipt)
	if timeout > 0 {
		kill := func() { _ = p.kill(true) } // Wait reports a failure
		p.stopTimeout = r.Life.KillAfter(id, timeout-time.Since(began), kill)
	}
	return p, nil
}

// launch waits for the guest's answer even after ctx ends or the timeout passes,
// because only the answer says what there is to kill.
func (r Runner) launch(
	ctx context.Context, cmd provider.Command, timeout time.Duration,
) (provider.ProcessID, provider.Output, error) {
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	answered := make(chan struct{})
	defer close(answered)
	defer context.AfterFunc(ctx, func() {
		if r.Life.WaitKillGrace(answered, nil) {
			r.Life.Fail(errors.New("the guest did not answer a request to start a command"))
		}
	})()
	return r.Processes.Start(context.WithoutCancel(ctx), cmd)
}

// Attach is like Start, but joins a command that was started before, and skips offset bytes of its output.
func (r Runner) Attach(
	ctx context.Context, id provider.ProcessID, offset int64, receipt *gate.Receipt,
) (*Process, error) {
	output, err := r.Processes.Attach(ctx, id, offset)
	if err != nil {
		return nil, receipt.Finish(fmt.Errorf("attach to process %d: %w", id, r.Life.Explain(err)))
	}
	p := r.newProcess(id, output, time.Now(), receipt)
	p.offset.Store(offset)
	return p, nil
}

// ResumeTimeouts gives the commands of a memory snapshot, or of an earlier owner, the time that they have left.
func (r Runner) ResumeTimeouts(left map[provider.ProcessID]time.Duration) {
	for id, timeout := range left {
		r.Life.KillAfter(id, timeout, func() { _ = r.kill(id, true) }) // a kill that fails ends the sandbox
	}
}

// kill ends the sandbox if the guest does not kill the process within the grace.
// It returns [provider.ErrNoProcess] if the process had exited.
func (r Runner) kill(id provider.ProcessID, timedOut bool) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		if r.Life.WaitKillGrace(ctx.Done(), nil) {
			cancel()
		}
	}()
	err := r.Processes.Kill(ctx, id, timedOut)
	if err == nil || errors.Is(err, provider.ErrNoProcess) {
		return err
	}
	if !errors.Is(err, provider.ErrDead) {
		//nolint:errorlint // err may be a context's, and the caller's context did not end
		r.Life.Fail(fmt.Errorf("the guest did not kill process %d when asked: %v", id, err))
	}
	return r.Life.Err()
}
