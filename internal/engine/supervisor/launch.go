//go:build linux

package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/limiter"
	"github.com/sandbox/sandbox/internal/text/printable"
)

const (
	maxLog       = 16 << 10
	pipeSize     = 256 << 10
	socketBuffer = 512 << 10
	stopGrace    = 2 * time.Second
)

// A Process is the host's handle on a supervisor.
type Process struct {
	// Stream leads to the standard input and output of the agent, or of a jail's command.
	Stream io.ReadWriteCloser
	// Limiter is set if the plan's is.
	Limiter *limiter.Client

	cmd     *exec.Cmd
	control *os.File
	will    Will
	log     head
}

// Launch starts a supervisor. Failures in the plan show as the end of Stream.
func Launch(plan Plan) (*Process, error) { return LaunchDuring(&plan, func() error { return nil }) }

// LaunchDuring has the supervisor's program load while prepare makes what the plan refers to. That may add its Cgroups.
func LaunchDuring(plan *Plan, prepare func() error) (*Process, error) {
	started := make(chan error, 1)
	var p *Process
	go func(early Plan) {
		var err error
		p, err = spawn(early)
		started <- err
	}(*plan)
	prepareErr := prepare()
	if err := <-started; err != nil {
		return nil, err
	}
	plan.Version = version
	encoded, err := json.Marshal(plan)
	if err = errors.Join(prepareErr, err); err != nil {
		p.Stop()
		return nil, err
	}
	go p.control.Write(encoded) //nolint:errcheck // if the supervisor has gone, its log says why
	return p, nil
}

// spawn leaves the supervisor waiting for its plan.
func spawn(plan Plan) (*Process, error) {
	stream, input, output, err := newStream(plan.Pipes)
	if err != nil {
		return nil, err
	}
	defer input.Close()
	defer output.Close()
	control, theirControl, err := socketPair()
	if err != nil {
		stream.Close()
		return nil, err
	}
	defer theirControl.Close()

	p := &Process{Stream: stream, control: control, will: plan.Will}
	p.cmd = &exec.Cmd{
		Path: plan.Agent, Args: []string{"sandbox-agent", "supervise"}, Env: []string{}, Dir: "/",
		Stdin: input, Stdout: output, Stderr: &p.log, ExtraFiles: []*os.File{theirControl},
		SysProcAttr: namespaces(plan), WaitDelay: stopGrace,
	}
	if end, ok := stream.(*os.File); ok && plan.Will.Time > 0 {
		p.cmd.ExtraFiles = append(p.cmd.ExtraFiles, end)
	}
	if err := p.start(plan); err != nil {
		stream.Close()
		control.Close()
		return nil, fmt.Errorf("create namespaces: %w", err)
	}
	return p, nil
}

func namespaces(plan Plan) *syscall.SysProcAttr {
	// Its own session keeps a terminal's signals away.
	attr := &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS}
	if plan.FirstID == 0 {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return attr
}

// newStream returns the host's end, and the guest's input and output.
func newStream(ofPipes bool) (_ io.ReadWriteCloser, input, output *os.File, err error) {
	if !ofPipes {
		ours, theirs, err := socketPair()
		return ours, theirs, theirs, err
	}
	var ours pipes
	if input, ours.to, err = os.Pipe(); err != nil {
		return nil, nil, nil, err
	}
	if ours.from, output, err = os.Pipe(); err != nil {
		return nil, nil, nil, errors.Join(err, input.Close(), ours.to.Close())
	}
	for _, end := range []*os.File{input, output} {
		_, _ = unix.FcntlInt(end.Fd(), unix.F_SETPIPE_SZ, pipeSize) // it is only quicker
	}
	return ours, input, output, nil
}

type pipes struct{ from, to *os.File }

func (p pipes) Read(buf []byte) (int, error)  { return p.from.Read(buf) }
func (p pipes) Write(buf []byte) (int, error) { return p.to.Write(buf) }
func (p pipes) Close() error                  { return errors.Join(p.from.Close(), p.to.Close()) }

// socketPair returns an end for Go's poller, and a blocking one for a child.
func socketPair() (ours, theirs *os.File, _ error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	for _, fd := range fds {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer) // it is only quicker
	}
	if err := unix.SetNonblock(fds[0], true); err != nil {
		return nil, nil, errors.Join(err, unix.Close(fds[0]), unix.Close(fds[1]))
	}
	return os.NewFile(uintptr(fds[0]), "sandbox"), os.NewFile(uintptr(fds[1]), "host"), nil
}

// Stop ends everything in the supervisor's namespaces, waits, and returns what
// was written to standard error there, as one safe line. It may be called once.
func (p *Process) Stop() (log string) {
	defer p.Stream.Close()
	p.control.Close()
	grace := stopGrace
	if p.will.applies() {
		grace += min(p.will.Time, LongestWill)
	}
	overdue := time.AfterFunc(grace, func() { _ = p.cmd.Process.Kill() })
	defer overdue.Stop()
	_ = p.cmd.Wait() // the log says more than the status
	return p.log.line()
}

// A head keeps the start of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), maxLog-len(*h))]...)
	return len(p), nil
}

func (h *head) line() string {
	return printable.Line(strings.ReplaceAll(strings.TrimSpace(string(*h)), "\n", "; "))
}
