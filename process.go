package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/sys/stall"
	"github.com/sandbox/sandbox/provider"
)

const (
	inputChunk = 32 << 10
	// cancelGrace is how long the caller's writers may take in all, once the caller has stopped waiting.
	cancelGrace = 250 * time.Millisecond
)

// A Process is a view of a running command.
type Process struct {
	box     *box
	id      ProcessID
	pid     int
	began   time.Time
	streams AttachOptions
	receipt *receipt
	output  *stall.Guard

	attached context.Context
	detach   context.CancelCauseFunc
	// failure is the first error from the caller's own reader or writers.
	failure atomic.Pointer[error]
	// delivering and delivered let a kill tell a slow caller from a stubborn guest.
	delivering atomic.Bool
	delivered  atomic.Int64
	offset     atomic.Int64
	// stopTimer, if set, is called when the process is known to have exited.
	stopTimer func()

	done   chan struct{}
	result Result // set, with err, before done is closed
	err    error
}

func (b *box) newProcess(id ProcessID, began time.Time, receipt *receipt, streams AttachOptions) *Process {
	p := &Process{box: b, id: id, began: began, streams: streams, receipt: receipt, done: make(chan struct{})}
	p.output = stall.NewGuard(cancelGrace)
	p.offset.Store(streams.Offset)
	p.attached, p.detach = context.WithCancelCause(context.Background())
	return p
}

func (p *Process) processes() provider.Processes { return p.box.instance.Processes() }

// ID is what [Sandbox.Attach] takes.
func (p *Process) ID() ProcessID { return p.id }

// PID is the guest's own number for the process, on engines that have them.
func (p *Process) PID() int { return p.pid }

// Offset is where in the output, both streams together, what has been delivered ends.
func (p *Process) Offset() int64 { return p.offset.Load() }

// Wait returns the result once the command has exited and its output has been
// delivered. If ctx ends first, the command goes on running.
func (p *Process) Wait(ctx context.Context) (Result, error) {
	defer p.box.use()()
	select {
	case <-p.done:
		return p.result, p.err
	case <-ctx.Done():
		return Result{}, ctx.Err()
	}
}

// Detach stops following the command and leaves it running, with its timeout.
// It does not wait for a stalled write, which [Process.Offset] then does not count.
func (p *Process) Detach() {
	p.output.LimitAll()
	p.detach(ErrDetached)
	<-p.done
}

// Input writes to the command's standard input, which [Cmd.OpenStdin] keeps open.
func (p *Process) Input(ctx context.Context, data []byte) error {
	defer p.box.touch()
	for len(data) > 0 {
		n := min(len(data), inputChunk)
		if err := p.processes().Input(ctx, p.id, data[:n]); err != nil {
			return p.box.explain(err)
		}
		p.receipt.received.Add(int64(n))
		data = data[n:]
	}
	return nil
}

// CloseInput shows the command the end of its input.
func (p *Process) CloseInput(ctx context.Context) error {
	return p.box.explain(p.processes().CloseInput(ctx, p.id))
}

// Signal sends a signal to the command. If a signal ends one that was sent SIGHUP,
// the rest of its process group gets SIGHUP too, as when a terminal closes.
func (p *Process) Signal(ctx context.Context, sig Signal) error {
	defer p.box.touch()
	if sig == 0 || sig > 64 {
		return invalid("signal", fmt.Errorf("%d is not between 1 and 64", sig))
	}
	if sig != SIGKILL {
		if err := p.box.require(provider.Signals); err != nil {
			return err
		}
	}
	return p.box.explain(p.processes().Signal(ctx, p.id, sig))
}

// Resize changes the size of the command's terminal.
func (p *Process) Resize(ctx context.Context, size WindowSize) error {
	defer p.box.touch()
	if err := p.box.require(provider.Terminals); err != nil {
		return err
	}
	return p.box.explain(p.processes().Resize(ctx, p.id, size))
}

// follow connects the caller's streams to the command.
func (p *Process) follow(output provider.Output, closeInputAtEOF bool) {
	if p.pid = output.PID(); p.streams.Stdin != nil {
		go p.feed(closeInputAtEOF)
	}
	go func() {
		defer close(p.done)
		defer p.detach(nil)
		defer context.AfterFunc(p.box.lifetime, p.output.LimitEach)()
		stdout, stderr := newCapture(p.streams.MaxCapture), newCapture(p.streams.MaxCapture)
		p.result.Exit, p.err = p.drain(output, orCapture(p.streams.Stdout, stdout), orCapture(p.streams.Stderr, stderr))
		p.result.Duration = time.Since(p.began)
		if p.streams.Stdout == nil {
			p.result.Stdout, p.result.StdoutDropped = stdout.finish()
		}
		if p.streams.Stderr == nil {
			p.result.Stderr, p.result.StderrDropped = stderr.finish()
		}
		if p.output.HasStalled() && p.err == nil {
			p.err = p.box.Err() // if the sandbox's end cut the output short, the result must not pass for whole
		}
		if failure := p.failure.Load(); failure != nil {
			p.err = errors.Join(*failure, p.err)
		}
		p.receipt.done(p.outcome(), p.err)
	}()
}

func (p *Process) outcome() audit.Outcome {
	outcome, exit := audit.Outcome{Process: uint64(p.id), Sent: p.delivered.Load()}, p.result.Exit
	switch {
	case exit.TimedOut:
		outcome.Killed = "timeout"
	case exit.OutOfMemory:
		outcome.Killed = "out of memory"
	case exit.Signal != 0:
		outcome.Killed = exit.Signal.String()
	}
	if exit.ExitCode >= 0 {
		outcome.ExitCode = &exit.ExitCode
	}
	return outcome
}

func orCapture(w io.Writer, fallback *capture) io.Writer {
	if w == nil {
		return fallback
	}
	return w
}

func (p *Process) drain(output provider.Output, stdout, stderr io.Writer) (Exit, error) {
	defer output.Close()
	for {
		event, err := output.Next(p.attached)
		switch {
		case p.attached.Err() != nil:
			return Exit{ExitCode: -1}, context.Cause(p.attached)
		case err != nil:
			return Exit{ExitCode: -1}, p.box.explain(err)
		case event.Exit != nil:
			p.forget()
			return *event.Exit, nil
		case event.Stderr:
			p.result.StderrDropped += p.deliver(stderr, event.Data)
		default:
			p.result.StdoutDropped += p.deliver(stdout, event.Data)
		}
		if !p.output.HasStalled() {
			p.offset.Store(event.Offset + int64(len(event.Data)))
		}
	}
}

// deliver returns how many bytes it dropped because a writer has stalled.
func (p *Process) deliver(w io.Writer, data []byte) (dropped int64) {
	p.delivered.Add(int64(len(data)))
	if p.failure.Load() != nil {
		return 0
	}
	if captured, isCapture := w.(*capture); isCapture {
		_, _ = captured.Write(data) // it neither fails nor waits
		return 0
	}
	p.delivering.Store(true)
	defer p.delivering.Store(false)
	err := p.output.Write(w, data)
	if p.output.HasStalled() { // and not by err, which a writer with a guard of its own gives too
		return int64(len(data))
	}
	if err != nil {
		p.fail(fmt.Errorf("write the command's output: %w", err))
	}
	return 0
}

// forget takes the process off the list before its result is returned.
func (p *Process) forget() {
	if p.stopTimer != nil {
		p.stopTimer()
	}
	ctx, cancel := context.WithTimeout(p.attached, p.box.shared.cfg.KillGrace)
	defer cancel()
	_ = p.processes().Forget(ctx, p.id) // another view may have been first; the result stands anyway
}

func (p *Process) feed(closeAtEOF bool) {
	buf := make([]byte, inputChunk)
	for {
		n, err := p.streams.Stdin.Read(buf)
		if p.attached.Err() != nil || p.Input(p.attached, buf[:n]) != nil {
			return // a command need not read its input
		}
		switch {
		case err == nil:
			continue
		case !errors.Is(err, io.EOF):
			// An end of input here would pass off a part as the whole.
			p.fail(fmt.Errorf("read the command's input: %w", err))
		case closeAtEOF:
			_ = p.CloseInput(p.attached) // it may have exited
		}
		return
	}
}

func (p *Process) fail(err error) {
	if p.failure.CompareAndSwap(nil, &err) {
		go p.kill(false) //nolint:errcheck // a kill that fails ends the sandbox, which Wait reports
	}
}
