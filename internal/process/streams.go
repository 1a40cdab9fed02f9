package process

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/provider"
)

// Follow connects the caller's streams to the command, until it exits or the view is detached.
func (p *Process) Follow(streams Streams) {
	p.streams = streams
	if p.streams.Stdin != nil {
		go p.copyInput()
	}
	go func() {
		defer close(p.done)
		defer p.detach(nil)
		defer context.AfterFunc(p.runner.Life.Context(), p.writers.LimitEach)()
		p.err = p.collectResult(p.output)
		if streamErr := p.streamErr.Load(); streamErr != nil {
			p.err = errors.Join(*streamErr, p.err)
		}
		p.receipt.Record(p.outcome(), p.err)
	}()
}

// collectResult delivers or captures all the output, and fills in p.result.
func (p *Process) collectResult(output provider.Output) (err error) {
	stdout, stderr := p.streams.Stdout, p.streams.Stderr
	if stdout == nil {
		captured := newCapture(p.streams.MaxCapture)
		stdout = captured
		defer func() { p.result.Stdout, p.result.StdoutDropped = captured.finish() }()
	}
	if stderr == nil {
		captured := newCapture(p.streams.MaxCapture)
		stderr = captured
		defer func() { p.result.Stderr, p.result.StderrDropped = captured.finish() }()
	}
	p.result.Exit, err = p.copyOutput(output, stdout, stderr)
	p.result.Duration = time.Since(p.began)
	if err == nil && p.writers.HasStalled() {
		return p.runner.Life.Err() // if the sandbox's end cut the output short, the result must not pass for whole
	}
	return err
}

func (p *Process) copyOutput(output provider.Output, stdout, stderr io.Writer) (provider.Exit, error) {
	defer output.Close()
	for {
		event, err := output.Next(p.attached)
		switch {
		case p.attached.Err() != nil:
			return provider.Exit{ExitCode: -1}, context.Cause(p.attached)
		case err != nil:
			return provider.Exit{ExitCode: -1}, p.runner.Life.Explain(err)
		case event.Exit != nil:
			p.forget()
			return *event.Exit, nil
		case event.Stderr:
			p.result.StderrDropped += p.deliver(stderr, event.Data)
		default:
			p.result.StdoutDropped += p.deliver(stdout, event.Data)
		}
		if !p.writers.HasStalled() {
			p.offset.Store(event.Offset + int64(len(event.Data)))
		}
	}
}

// deliver writes output to w, and returns how many bytes it dropped because a writer has stalled.
func (p *Process) deliver(w io.Writer, data []byte) (dropped int64) {
	p.count(data)
	if p.streamErr.Load() != nil {
		return 0
	}
	if captured, isCapture := w.(*capture); isCapture {
		_, _ = captured.Write(data) // it neither fails nor waits
		return 0
	}
	p.isWriting.Store(true)
	defer p.isWriting.Store(false)
	err := p.writers.Write(w, data)
	if p.writers.HasStalled() { // err cannot tell, since a writer with a guard of its own gives the same
		return int64(len(data))
	}
	if err != nil {
		p.failStream(fmt.Errorf("write the command's output: %w", err))
	}
	return 0
}

// count adds to the output that has been received, and ends a sandbox whose killed command goes on writing.
func (p *Process) count(data []byte) {
	received := p.received.Add(int64(len(data)))
	if most := p.maxReceived.Load(); most > 0 && received > most {
		p.failSandbox()
	}
}

// forget takes the process off the guest's list before its result is returned.
func (p *Process) forget() {
	if p.stopTimeout != nil {
		p.stopTimeout()
	}
	ctx, cancel := context.WithTimeout(p.attached, p.runner.Life.KillGrace())
	defer cancel()
	_ = p.runner.Processes.Forget(ctx, p.id) // another view may have been first; the result stands anyway
}

func (p *Process) copyInput() {
	buf := make([]byte, inputChunk)
	for {
		n, err := p.streams.Stdin.Read(buf)
		if p.attached.Err() != nil {
			return
		}
		if err := p.Input(p.attached, buf[:n]); err != nil {
			return // a command need not read its input
		}
		switch {
		case err == nil:
			continue
		case !errors.Is(err, io.EOF):
			// To close the input here would pass off a part of it as the whole.
			p.failStream(fmt.Errorf("read the command's input: %w", err))
		case !p.streams.KeepInputOpen:
			_ = p.CloseInput(p.attached) // the command may have exited
		}
		return
	}
}

// failStream kills the command, because one of the caller's streams has failed.
func (p *Process) failStream(err error) {
	if p.streamErr.CompareAndSwap(nil, &err) {
		go p.kill(false) //nolint:errcheck // a kill that fails ends the sandbox, which Wait reports
	}
}

// outcome is the result as the log has it.
func (p *Process) outcome() audit.Outcome {
	outcome := audit.Outcome{Process: uint64(p.id), Sent: p.received.Load()}
	exit := p.result.Exit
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
