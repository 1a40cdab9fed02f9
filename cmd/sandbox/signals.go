package main

import (
	"context"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sandbox/sandbox"
)

// hangUpGrace is how long a command may outlast its terminal.
const hangUpGrace = 5 * time.Second

// ignoresHangUps is true under nohup.
var ignoresHangUps = signal.Ignored(syscall.SIGHUP)

// stopSignals are the signals that ask the program to end. `sandbox run` passes them on to its command.
var stopSignals = func() []os.Signal {
	signals := []os.Signal{syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}
	if ignoresHangUps {
		return signals
	}
	return append(signals, syscall.SIGHUP)
}()

// guestSignal converts one of stopSignals, which have the same numbers on every system.
func guestSignal(sig os.Signal) sandbox.Signal { return sandbox.Signal(sig.(syscall.Signal)) }

// caughtSignals records the signals that have come since catchSignals.
type caughtSignals struct {
	// pending has the signals that are yet to be passed to the command.
	pending chan sandbox.Signal
	// first is the number of the first signal, or 0.
	first atomic.Int32
	// leavesOnHangUp has forward detach from its command, where it would otherwise send SIGHUP.
	leavesOnHangUp bool
}

// catchSignals catches stopSignals until the program ends, and returns a context that the first signal
// cancels. From then on no stalled reader holds the program up, and after a second signal no slow reader does.
func catchSignals(ctx context.Context) (context.Context, *caughtSignals) {
	// With SIGPIPE caught, a write to a closed pipe is an error, and the program can clean up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	incoming := make(chan os.Signal, 4)
	signal.Notify(incoming, stopSignals...)
	caught := &caughtSignals{pending: make(chan sandbox.Signal, 4)}
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		for sig := range incoming {
			if caught.first.CompareAndSwap(0, int32(guestSignal(sig))) {
				giveUpOnStalledReaders()
			} else {
				giveUpOnSlowReaders()
			}
			cancel()
			select {
			case caught.pending <- guestSignal(sig):
			default: // no command is there to take the signal
			}
		}
	}()
	return ctx, caught
}

// status returns the exit status of a program that the first signal ended, or 0 if no signal has come.
func (c *caughtSignals) status() exitStatus {
	if first := c.first.Load(); first != 0 {
		return exitStatus(128 + first)
	}
	return 0
}

// forward passes signals on to p until ctx ends. The first signal is passed on, and a later signal kills the
// command with all that it started. SIGHUP is treated differently, since a terminal that closes often sends
// two. Once the terminal has closed, or a second SIGHUP has come, the command alone is killed unless it ends
// within hangUpGrace.
func (c *caughtSignals) forward(ctx context.Context, p *sandbox.Process, terminal *hangUpWatcher) {
	send := func(sig sandbox.Signal) {
		if err := p.Signal(ctx, sig); err != nil {
			_ = p.Kill(ctx) // the engine has no signals; Wait reports the outcome
		}
	}
	var hasSignalled, hasHungUp bool
	var overdue <-chan time.Time
	hangUp := func(isFinal bool) {
		if c.leavesOnHangUp {
			p.Detach()
			return
		}
		if !hasHungUp {
			hasHungUp = true
			go send(sandbox.SIGHUP)
		}
		if isFinal && overdue == nil {
			overdue = time.After(hangUpGrace)
		}
	}
	terminalClosed := terminal.happened
	if ignoresHangUps {
		terminalClosed = nil
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-terminalClosed:
			terminalClosed = nil
			hangUp(true)
		case <-overdue:
			go send(sandbox.SIGKILL)
		case sig := <-c.pending:
			switch {
			case sig == sandbox.SIGHUP:
				terminal.check()
				hangUp(hasHungUp)
			case hasSignalled:
				go p.Kill(ctx) //nolint:errcheck // Wait reports the outcome
			default:
				hasSignalled = true
				go send(sig)
			}
		}
	}
}
