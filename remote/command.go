package remote

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/proto/tether"
	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/text/printable"
)

const (
	// exitTime is how long a command whose streams have ended has to exit by itself, with a status that may explain it.
	exitTime = time.Second
	// maxComplaint bounds what is kept of a command's standard error.
	maxComplaint = 1 << 10
	// notFoundStatus is what a shell exits with when it cannot find a program.
	notFoundStatus = 127
)

// A run is one run of a machine's command, as a connection.
type run struct {
	machine *machine
	cmd     *exec.Cmd
	*bufio.Reader
	io.Writer
	// pipes are this process's ends of the command's standard input and output.
	pipes     [2]io.Closer
	complaint tail
}

// run starts the command. It is killed when ctx ends, and [run.explain] must be called.
func (m *machine) run(ctx context.Context) (*run, error) {
	args := slices.Concat(m.command[1:], []string{"sandbox", "remote"})
	r := &run{machine: m, cmd: exec.CommandContext(ctx, m.command[0], args...)}
	r.cmd.Stderr = &r.complaint
	r.cmd.WaitDelay = exitTime // ssh may leave a master connection behind, which keeps standard error open
	r.cmd.Cancel = func() error { return errors.Join(r.Close(), r.cmd.Process.Kill()) }
	stdin, inErr := r.cmd.StdinPipe()
	stdout, outErr := r.cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	r.Reader, r.Writer, r.pipes = bufio.NewReader(stdout), stdin, [2]io.Closer{stdin, stdout}
	return r, r.cmd.Start()
}

// Close ends both directions.
func (r *run) Close() error {
	r.pipes[0].Close()
	r.pipes[1].Close()
	return nil
}

func (r *run) greet(hello via.Hello) error {
	overdue := time.AfterFunc(greetingTimeout, func() { r.Close() })
	err := via.AwaitMarker(r.Reader)
	if err == nil {
		r.machine.hasAnswered.Store(true)
		err = via.Greet(r.Reader, r.Writer, hello)
	}
	if !overdue.Stop() {
		return fmt.Errorf("no greeting came in %v", greetingTimeout)
	}
	return err
}

// explain ends the command, and returns the best account of why its connection ended with cause.
func (r *run) explain(cause error) error {
	r.Close()
	kill := time.AfterFunc(exitTime, func() { _ = r.cmd.Process.Kill() }) // it may just have exited
	defer kill.Stop()
	_ = r.cmd.Wait() // ProcessState says how it went
	said := printable.Line(string(r.complaint))
	switch {
	case errors.Is(cause, via.ErrRefused), errors.Is(cause, tether.ErrProtocol):
		return cause
	case strings.Contains(said, `unknown command "remote"`):
		return fmt.Errorf("%w: its `sandbox` is of an earlier release; install the same release on both", via.ErrRefused)
	case r.cmd.ProcessState.ExitCode() == notFoundStatus:
		return fmt.Errorf("%w: `sandbox` is not on the PATH that a command gets there (%s); "+
			"install it and `sandbox-agent`, in /usr/local/bin for example", via.ErrRefused, said)
	case !errors.Is(cause, io.EOF) && !errors.Is(cause, io.ErrUnexpectedEOF):
		return fmt.Errorf("%w (%s)", cause, cmp.Or(said, r.cmd.ProcessState.String()))
	}
	return fmt.Errorf("the command ended with %v: %s", r.cmd.ProcessState, cmp.Or(said, "it gave no reason"))
}

// explain names the machine in err.
func (m *machine) explain(err error) error { return fmt.Errorf("via %.200q: %w", m.Via(), err) }

// A tail keeps the last maxComplaint bytes that are written to it.
type tail []byte

func (t *tail) Write(p []byte) (int, error) {
	*t = append(*t, p...)
	*t = (*t)[max(0, len(*t)-maxComplaint):]
	return len(p), nil
}
