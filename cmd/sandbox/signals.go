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

// forwarded are the signals that ask the program to end.
var forwarded = func() []os.Signal {
	signals := []os.Signal{syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}
	if ignoresHangUps {
		return signals
	}
	return append(signals, syscall.SIGHUP)
}()

// These have the same numbers on every system.
func guestSignal(sig os.Signal) sandbox.Signal { return sandbox.Signal(sig.(syscall.Signal)) }

// caughtSignals are those that have come since catchSignals.
type caughtSignals struct {
	// pending has those that are yet to be passed to the command.
	pending chan sandbox.Signal
	// first is the number of the first one, or 0.
	first atomic.Int32
}

// catchSignals catches the forwarded signals until the program ends, and returns a context that
// the first one cancels. From then on no stalled reader holds the program up.
func catchSignals(ctx context.Context) (context.Context, *caughtSignals) {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // so that a closed pipe is an error, and we clean up
	incoming := make(chan os.Signal, 4)
	signal.Notify(incoming, forwarded...)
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
			default: // no command is there to take it
			}
		}
	}()
	return ctx, caught
}

// status is that of a program which the first signal ended, or 0 if none has come.
func (c *caughtSignals) status() exitStatus {
	if first := c.first.Load(); first != 0 {
		return exitStatus(128 + first)
	}
	return 0
}

// forward passes the first signal on, and takes a later one for an order to kill the command with
// all that it started. SIGHUP is apart, since a terminal that closes often sends two: after that,
// or a second SIGHUP, the command alone is killed unless it ends within hangUpGrace.
func (c *caughtSignals) forward(ctx context.Context, p *sandbox.Process, terminal *hangUp) {
	send := func(sig sandbox.Signal) {
		if p.Signal(ctx, sig) != nil {
			_ = p.Kill(ctx) // the engine has no signals; Wait reports the outcome
		}
	}
	var hasSignalled, hasHungUp bool
	var overdue <-chan time.Time
	hangUp := func(isFinal bool) {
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
