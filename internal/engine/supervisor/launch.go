//go:build linux

package supervisor

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/limiter"
	"github.com/sandbox/sandbox/internal/sys/pipering"
	"github.com/sandbox/sandbox/internal/text/printable"
)

const (
	// maxLog is how many bytes a boundedLog keeps.
	maxLog = 16 << 10
	// pipeSize and socketBuffer are the buffer sizes that are requested for a stream.
	pipeSize     = pipering.MaxPipeSize
	socketBuffer = 512 << 10
	// stopGrace is how long a supervisor has to end by itself before it is killed.
	stopGrace = 2 * time.Second
)

// A Process is the host's handle on a supervisor.
type Process struct {
	// Stream leads to the standard input and output of the agent, or of a jail's command.
	Stream io.ReadWriteCloser
	// Limiter is the connection to the supervisor's limiter. It is nil unless the plan has a Limiter.
	Limiter *limiter.Client

	pid int
	// cmd is set if this process started the supervisor, and otherwise adopted is its pidfd.
	cmd      *exec.Cmd
	adopted  *os.File
	control  *os.File
	work     string
	exitSave ExitSave

	// log has what was read from logPipe, once logDone is closed.
	logPipe *os.File
	log     boundedLog
	logDone chan struct{}

	// isKept says that the supervisor has a copy of each connection, and isLetGo that Stop is to leave it running.
	isKept  bool
	isLetGo atomic.Bool
}

// Launch starts a supervisor. If the supervisor fails to carry out the plan, Stream ends and [Process.Stop] returns
// the reason.
func Launch(plan Plan) (*Process, error) {
	return LaunchDuring(&plan, func(func() (int, error)) error { return nil })
}

// LaunchDuring is Launch, but runs prepare while the supervisor's program loads. prepare makes what the plan refers
// to, and may call [Plan.StartIn], because the plan is sent only afterwards. awaitPID returns the supervisor's id.
func LaunchDuring(plan *Plan, prepare func(awaitPID func() (int, error)) error) (*Process, error) {
	early := *plan
	awaitSpawn := sync.OnceValues(func() (*Process, error) { return spawn(early) })
	go awaitSpawn() //nolint:errcheck // the calls below get the result
	prepareErr := prepare(func() (int, error) {
		p, err := awaitSpawn()
		if err != nil {
			return 0, err
		}
		return p.pid, nil
	})
	p, err := awaitSpawn()
	if err != nil {
		return nil, err
	}
	if prepareErr != nil {
		p.Stop()
		return nil, prepareErr
	}
	plan.Version = version
	encoded, err := json.Marshal(plan)
	if err != nil {
		p.Stop()
		return nil, err
	}
	go p.control.Write(encoded) //nolint:errcheck // if the supervisor has gone, its log says why
	return p, nil
}

// StartIn has the runtime start in group.
func (p *Plan) StartIn(group *cgroup.Group) {
	p.Cgroups = group.Dirs()
	p.CgroupUnified = group.Unified()
}

// spawn starts the supervisor's process, which then waits for its plan on the control socket.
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
	logPipe, theirLog, err := os.Pipe()
	if err != nil {
		stream.Close()
		control.Close()
		return nil, err
	}
	defer theirLog.Close()

	p := &Process{Stream: stream, control: control, work: plan.Work, exitSave: plan.ExitSave}
	p.cmd = &exec.Cmd{
		Path: plan.Agent, Args: []string{"sandbox-agent", Role}, Env: []string{}, Dir: "/",
		Stdin: input, Stdout: output, Stderr: theirLog, ExtraFiles: []*os.File{theirControl},
		SysProcAttr: namespaces(plan.FirstID == 0),
	}
	if hostEnd, ok := stream.(*os.File); ok && p.exitSave.Time > 0 {
		p.cmd.ExtraFiles = append(p.cmd.ExtraFiles, hostEnd) // becomes hostEndFD
	}
	if err := p.start(plan); err != nil {
		stream.Close()
		control.Close()
		logPipe.Close()
		return nil, fmt.Errorf("create namespaces: %w", err)
	}
	p.pid = p.cmd.Process.Pid
	p.readLog(logPipe)
	return p, nil
}

// readLog reads the standard error of the supervisor's namespaces in the background, until that ends.
func (p *Process) readLog(pipe *os.File) {
	p.logPipe = pipe
	p.logDone = make(chan struct{})
	go func() {
		defer close(p.logDone)
		_, _ = io.Copy(&p.log, struct{ io.Reader }{pipe}) // any error is the end
	}()
}

// namespaces returns the attributes that start a supervisor in new namespaces. Without root it needs a user namespace
// too.
func namespaces(isRootless bool) *syscall.SysProcAttr {
	// A session of its own keeps a terminal's signals from the supervisor.
	attr := &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS}
	if isRootless {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return attr
}

// Stop ends everything in the supervisor's namespaces, and waits for that. It returns what was written to standard
// error there, as one printable line. Stop may be called only once.
func (p *Process) Stop() (log string) {
	if p.isLetGo.Load() {
		p.disconnect()
		return ""
	}
	defer p.Stream.Close()
	defer p.logPipe.Close()
	if p.work != "" {
		withdrawTerms(p.work)
	}
	p.control.Close()
	grace := stopGrace
	if p.exitSave.isWanted() {
		grace += p.exitSave.timeout()
	}
	overdue := time.AfterFunc(grace, p.Kill)
	defer overdue.Stop()
	if p.cmd == nil {
		p.awaitAdopted()
	} else {
		_ = p.cmd.Wait() // the log says more than the status
	}
	_ = p.logPipe.SetReadDeadline(time.Now().Add(stopGrace)) // a fork of this process may hold the pipe for a moment
	<-p.logDone
	return p.log.line()
}

// Kill kills the supervisor, and so all its namespace, with no save on exit. Stop must still be called.
func (p *Process) Kill() {
	if p.cmd == nil {
		p.killAdopted()
		return
	}
	_ = p.cmd.Process.Kill() // it may have ended
}

// A boundedLog keeps the first maxLog bytes that are written to it, and discards the rest.
type boundedLog []byte

func (h *boundedLog) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), maxLog-len(*h))]...)
	return len(p), nil
}

// goroutineStack matches the start of a Go program's stack trace, as far as its first few calls.
var goroutineStack = regexp.MustCompile(`(?m)^goroutine \d+ .*\n(.+\n){0,8}`)

// line returns the log as one line that is safe to print. Of a panic it keeps the message, and where that came from.
func (h *boundedLog) line() string {
	log := *h
	if stack := goroutineStack.FindIndex(log); stack != nil {
		log = log[:stack[1]]
	}
	var lines []string
	for line := range strings.Lines(string(log)) {
		if line = strings.TrimSpace(line); line != "" {
			lines = append(lines, line)
		}
	}
	return printable.Line(strings.Join(lines, "; "))
}
