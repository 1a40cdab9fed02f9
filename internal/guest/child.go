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

const (
	// maxPipe is the most that a process can have left unread in a pipe.
	maxPipe = 1 << 20
	// A pipe goes from usualPipe to busyPipe once its writer has filled it.
	usualPipe = 64 << 10
	busyPipe  = 256 << 10
	endOfFile = 0x04 // Ctrl-D
)

// A child is a command that the host started.
type child struct {
	process
	forker  *forker
	streams *stdio
	relays  sync.WaitGroup
	// isHungUp says that the host has sent it SIGHUP.
	isHungUp atomic.Bool

	inputMu sync.Mutex
	midLine bool // the last input did not end a line
}

func newChild(f *forker, p process, streams *stdio, stdout, stderr io.Writer) *child {
	c := &child{process: p, forker: f, streams: streams}
	c.startRelay(streams.stdout, stdout)
	if streams.stderr != nil {
		c.startRelay(streams.stderr, stderr)
	}
	return c
}

var relayBuffers = sync.Pool{New: func() any { return new([busyPipe]byte) }}

// startRelay passes on what is written up to the command's exit. Background
// processes may write more, which is read and dropped so that they live on.
func (c *child) startRelay(from *os.File, to io.Writer) {
	c.relays.Add(1)
	go func() {
		defer from.Close()
		buf := relayBuffers.Get().(*[busyPipe]byte)
		_, err := io.CopyBuffer(to, &growing{file: from}, buf[:])
		if errors.Is(err, os.ErrDeadlineExceeded) {
			_, _ = io.CopyBuffer(to, io.LimitReader(pending{from}, maxPipe), buf[:]) // ends in EAGAIN
		}
		relayBuffers.Put(buf)
		c.relays.Done()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			_ = from.SetReadDeadline(time.Time{})
			_, _ = io.Copy(io.Discard, struct{ io.Reader }{from})
		}
	}()
}

// growing widens a pipe the first time that it is found full, so that its two ends take fewer turns.
type growing struct {
	file     *os.File
	hasGrown bool
}

func (g *growing) Read(buf []byte) (int, error) {
	n, err := g.file.Read(buf)
	if n >= usualPipe && !g.hasGrown {
		g.hasGrown = true
		_ = withFD(g.file, func(fd int) error { // it is only quicker
			if size, err := unix.FcntlInt(uintptr(fd), unix.F_GETPIPE_SZ, 0); err != nil || size >= busyPipe {
				return err
			}
			_, err := unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, busyPipe)
			return err
		})
	}
	return n, err
}

// pending reads only what is already there.
type pending struct{ file *os.File }

func (p pending) Read(buf []byte) (n int, err error) {
	err = withFD(p.file, func(fd int) error {
		for n, err = unix.Read(fd, buf); errors.Is(err, unix.EINTR); {
			n, err = unix.Read(fd, buf)
		}
		return err
	})
	if err == nil && n == 0 {
		err = io.EOF
	}
	return max(n, 0), err
}

func (c *child) PID() int { return c.pid }

func (c *child) Wait() provider.Exit {
	status := <-c.status
	if c.isHungUp.Load() && status.Signaled() {
		// Linux does this for a terminal's foreground group. gVisor does not, and a command may have no terminal.
		_ = unix.Kill(-c.pid, unix.SIGHUP) // the group may be empty
	}
	for _, output := range []*os.File{c.streams.stdout, c.streams.stderr} {
		_ = output.SetReadDeadline(time.Unix(1, 0)) // it may be nil, or closed already
	}
	c.relays.Wait()
	if !c.streams.terminal {
		c.streams.stdin.Close()
	}
	exit := provider.Exit{ExitCode: status.ExitStatus()}
	if status.Signaled() {
		exit = provider.Killed(provider.Signal(status.Signal()))
	}
	exit.OutOfMemory = exit.ExitCode == provider.Killed(provider.SIGKILL).ExitCode && c.forker.oomKills() > c.oomKills
	return exit
}

func (c *child) Input(ctx context.Context, data []byte) error {
	stdin := c.streams.stdin
	if stdin == nil {
		return provider.ErrInputClosed
	}
	c.inputMu.Lock()
	defer c.inputMu.Unlock()
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = stdin.SetWriteDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	n, err := stdin.Write(data)
	if n > 0 {
		c.midLine = data[n-1] != '\n' && data[n-1] != '\r' && data[n-1] != endOfFile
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

// CloseInput on a terminal types Ctrl-D, which means the end only at the start
// of a line.
func (c *child) CloseInput() error {
	if !c.streams.terminal {
		c.streams.stdin.Close()
		return nil
	}
	c.inputMu.Lock()
	keys := []byte{endOfFile}
	if c.midLine {
		keys = append(keys, endOfFile)
	}
	c.inputMu.Unlock()
	return c.Input(context.Background(), keys)
}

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

func (c *child) Resize(size provider.WindowSize) error {
	if !c.streams.terminal {
		return fmt.Errorf("%w: the command has no terminal", fs.ErrInvalid)
	}
	return c.streams.resize(size)
}

func (c *child) Kill(ctx context.Context) error { return c.forker.killTree(ctx, c.process) }
