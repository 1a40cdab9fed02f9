//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// endOfFile is Ctrl-D.
const endOfFile = 0x04

// longAgo is a deadline that has passed, which interrupts a read or a write.
var longAgo = time.Unix(1, 0)

// A child is a command that the host started. It implements proctable.Child.
type child struct {
	process
	forker      *forker
	streams     *stdio
	secretFiles secretFiles
	// relays counts the output streams that have yet to deliver what was written before the exit.
	relays sync.WaitGroup
	// isHungUp says that the host has sent the command SIGHUP.
	isHungUp atomic.Bool

	// inputMu is held for each write to the command's input, and guards isMidLine.
	inputMu   sync.Mutex
	isMidLine bool // the last input did not end a line
}

// newChild starts copying the output of p to stdout and stderr.
func newChild(f *forker, p process, streams *stdio, stdout, stderr io.Writer) *child {
	c := &child{process: p, forker: f, streams: streams}
	c.startRelay(streams.stdout, stdout)
	if streams.stderr != nil {
		c.startRelay(streams.stderr, stderr)
	}
	return c
}

func (c *child) startRelay(from *os.File, to io.Writer) {
	c.relays.Add(1)
	go relayOutput(from, to, c.relays.Done)
}

func (c *child) PID() int { return c.pid }

// Wait returns once the command has exited and its output has been delivered.
func (c *child) Wait() provider.Exit {
	status := <-c.status
	c.secretFiles.remove()
	if c.isHungUp.Load() && status.Signaled() {
		// Pass the hangup on to the command's process group. Linux does so for a terminal's foreground group, but
		// gVisor does not, and a command may have no terminal.
		_ = unix.Kill(-c.pid, unix.SIGHUP) // the group may be empty
	}
	for _, output := range []*os.File{c.streams.stdout, c.streams.stderr} {
		_ = output.SetReadDeadline(longAgo) // output may be nil, or closed already
	}
	c.relays.Wait()
	if !c.streams.terminal {
		c.streams.stdin.Close()
	}
	exit := provider.Exit{ExitCode: status.ExitStatus()}
	if status.Signaled() {
		exit = provider.Killed(provider.Signal(status.Signal()))
	}
	// A shell passes on the status of a child that was killed, so the code counts and not only the signal.
	looksKilled := exit.ExitCode == provider.Killed(provider.SIGKILL).ExitCode
	exit.OutOfMemory = looksKilled && c.forker.oomKills() > c.oomKillsAtStart
	return exit
}

// Input writes data to the command's standard input. It waits for the command to read, until ctx ends.
func (c *child) Input(ctx context.Context, data []byte) error {
	stdin := c.streams.stdin
	if stdin == nil {
		return provider.ErrInputClosed
	}
	c.inputMu.Lock()
	defer c.inputMu.Unlock()
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = stdin.SetWriteDeadline(longAgo)
		close(interrupted)
	})
	write := stdin.Write
	if c.streams.terminal {
		write = c.streams.typeKeys
	}
	n, err := write(data)
	if n > 0 {
		c.isMidLine = data[n-1] != '\n' && data[n-1] != '\r' && data[n-1] != endOfFile
	}
	if !stop() {
		<-interrupted
		_ = stdin.SetWriteDeadline(time.Time{})
		return ctx.Err()
	}
	if err != nil {
		return provider.ErrInputClosed
	}
	return nil
}

// CloseInput ends the command's input. On a terminal it types Ctrl-D, twice if need be, since that key means the end
// of the input only at the start of a line.
func (c *child) CloseInput() error {
	if !c.streams.terminal {
		c.streams.stdin.Close()
		return nil
	}
	c.inputMu.Lock()
	keys := []byte{endOfFile}
	if c.isMidLine {
		keys = append(keys, endOfFile)
	}
	c.inputMu.Unlock()
	return c.Input(context.Background(), keys)
}

// Signal sends sig to the command's first process alone.
func (c *child) Signal(sig provider.Signal) error {
	if sig == provider.SIGHUP {
		c.isHungUp.Store(true)
	}
	err := c.forker.signal(c.process, unix.Signal(sig))
	if errors.Is(err, unix.ESRCH) {
		return provider.ErrNoProcess
	}
	return err
}

// Resize sets the size of the command's terminal.
func (c *child) Resize(size provider.WindowSize) error {
	if !c.streams.terminal {
		return fmt.Errorf("%w: the command has no terminal", fs.ErrInvalid)
	}
	if err := c.streams.resize(size); err != nil {
		return err
	}
	if c.forker.signalResizes.Load() {
		c.streams.signalResize()
	}
	return nil
}

// Kill ends the command and all its descendants.
func (c *child) Kill(ctx context.Context) error { return c.forker.killTree(ctx, c.process) }
