package process

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/sys/stall"
	"github.com/sandbox/sandbox/provider"
)

const (
	inputChunk = 32 << 10
	// cancelGrace is how long the caller's writers may take in all, once the caller has stopped waiting.
	cancelGrace = 250 * time.Millisecond
	// maxOutputAfterKill is far more than the pipes and buffers of an honest guest hold.
	maxOutputAfterKill = 64 << 20
)

// A Result is how a command ended. It converts to the public type of that name.
type Result struct {
	provider.Exit
	Stdout, Stderr               []byte
	StdoutDropped, StderrDropped int64
	Duration                     time.Duration
}

// A Process is one caller's view of a running command. The public type of that name documents its methods.
type Process struct {
	runner  Runner
	id      provider.ProcessID
	output  provider.Output
	began   time.Time
	streams Streams
	receipt *gate.Receipt
	// writers gives up on the caller's writers if they stall.
	writers *stall.Guard
	// stopTimeout, if set, is called when the command is known to have exited.
	stopTimeout func()

	// attached ends, by detach, when the view stops following the command.
	attached context.Context
	detach   context.CancelCauseFunc
	// streamErr is the first error from the caller's own reader or writers.
	streamErr atomic.Pointer[error]
	// offset is where the output that has reached the caller ends.
	offset atomic.Int64
	// received counts the bytes of output, and isWriting is set while a caller's writer has some.
	// They let a kill tell a slow caller from a guest that does not obey.
	received  atomic.Int64
	isWriting atomic.Bool
	// maxReceived, once a kill has set it, is the most that received may come to.
	maxReceived atomic.Int64

	// done is closed after result and err are set.
	done   chan struct{}
	result Result
	err    error
}

func (r Runner) newProcess(
	id provider.ProcessID, output provider.Output, began time.Time, receipt *gate.Receipt,
) *Process {
	p := &Process{
		runner: r, id: id, output: output, began: began, receipt: receipt,
		writers: stall.NewGuard(cancelGrace), done: make(chan struct{}),
	}
	p.attached, p.detach = context.WithCancelCause(context.Background())
	return p
}

// ID names the command within its sandbox.
func (p *Process) ID() provider.ProcessID { return p.id }

// PID is the guest's own number for the process.
func (p *Process) PID() int { return p.output.PID() }

// Offset is where the output that has been delivered ends.
func (p *Process) Offset() int64 { return p.offset.Load() }

// Wait returns the result. If ctx ends first, the command goes on running.
func (p *Process) Wait(ctx context.Context) (Result, error) {
	defer p.runner.Life.Use()()
	select {
	case <-p.done:
		return p.result, p.err
	case <-ctx.Done():
		return Result{}, ctx.Err()
	}
}

// Await is like Wait, for a watcher whose waiting is no use of the sandbox.
func (p *Process) Await() (Result, error) {
	<-p.done
	return p.result, p.err
}

// WaitOrKill returns the result. If ctx ends first, it kills the command, and returns the result so far.
func (p *Process) WaitOrKill(ctx context.Context) (Result, error) {
	select {
	case <-p.done:
		return p.result, p.err
	case <-ctx.Done():
	}
	p.writers.LimitAll()
	killErr := p.kill(errors.Is(ctx.Err(), context.DeadlineExceeded))
	<-p.done
	if errors.Is(killErr, provider.ErrNoProcess) && !p.writers.HasStalled() { // the command had finished in time
		return p.result, p.err
	}
	return p.result, errors.Join(ctx.Err(), p.err)
}

// Detach stops following the command.
func (p *Process) Detach() {
	p.writers.LimitAll()
	p.detach(errs.ErrDetached)
	<-p.done
}

// Input writes to the command's standard input.
func (p *Process) Input(ctx context.Context, data []byte) error {
	defer p.runner.Life.Touch()
	for chunk := range slices.Chunk(data, inputChunk) {
		if err := p.runner.Processes.Input(ctx, p.id, chunk); err != nil {
			return p.runner.Life.Explain(err)
		}
		p.receipt.Received.Add(int64(len(chunk)))
	}
	return nil
}

// CloseInput shows the command the end of its input.
func (p *Process) CloseInput(ctx context.Context) error {
	return p.runner.Life.Explain(p.runner.Processes.CloseInput(ctx, p.id))
}

// Signal sends a signal to the command.
func (p *Process) Signal(ctx context.Context, sig provider.Signal) error {
	defer p.runner.Life.Touch()
	if sig == 0 || sig > 64 {
		return errs.Invalidf("signal", "%d is not between 1 and 64", sig)
	}
	if sig != provider.SIGKILL {
		if err := p.runner.Require(provider.Signals); err != nil {
			return err
		}
	}
	return p.runner.Life.Explain(p.runner.Processes.Signal(ctx, p.id, sig))
}

// Resize changes the size of the command's terminal.
func (p *Process) Resize(ctx context.Context, size provider.WindowSize) error {
	defer p.runner.Life.Touch()
	if err := p.runner.Require(provider.Terminals); err != nil {
		return err
	}
	return p.runner.Life.Explain(p.runner.Processes.Resize(ctx, p.id, size))
}

// Kill ends the command and all that it started. The kill goes on even if ctx ends.
func (p *Process) Kill(ctx context.Context) error {
	killed := make(chan error, 1)
	go func() { killed <- p.kill(false) }()
	select {
	case err := <-killed:
		if errors.Is(err, provider.ErrNoProcess) {
			return nil
		}
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// kill is like Runner.kill. Whatever it returns, the process's output then ends in bounded time.
func (p *Process) kill(timedOut bool) error {
	err := p.runner.kill(p.id, timedOut)
	if err == nil || !timedOut { // a command that ended within its timeout loses no output to that
		p.writers.LimitEach()
	}
	if err == nil || errors.Is(err, provider.ErrNoProcess) {
		p.maxReceived.CompareAndSwap(0, p.received.Load()+maxOutputAfterKill)
		go func() {
			if p.runner.Life.WaitKillGrace(p.done, p.isWriting.Load) {
				p.failSandbox()
			}
		}()
	}
	return err
}

// failSandbox is for a guest that says that a process is gone, but does not end its output.
func (p *Process) failSandbox() {
	p.runner.Life.Fail(fmt.Errorf("process %d did not end when it was killed", p.id))
}
