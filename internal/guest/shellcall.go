//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/procstat"
	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/provider"
)

const (
	// A shell is told to give up a call again and again. It has firstStopWait for that, and then twice as long each
	// time. Once that is more than stopGrace, it is killed.
	firstStopWait = 200 * time.Millisecond
	stopGrace     = 2 * time.Second
)

// A shellCall is one script in a long-lived shell. It implements proctable.Child, so that the host follows it, and
// kills it, as it does any command.
type shellCall struct {
	endedCall
	forker *forker
	shell  *shell
	id     int
	// outputs are the agent's ends of the call's FIFOs. writers keep those from ending before the shell has opened them.
	outputs, writers []*os.File
	relays           sync.WaitGroup
	// earlierJobs are the shell's children from before the call.
	earlierJobs     []int
	oomKillsAtStart int
	// programs are those that were last signalled, whose parents may since have died.
	programs map[int]bool

	// stop asks for the call to be stopped, and done is closed when it has ended.
	stop     func()
	stopping context.Context
	done     chan struct{}
}

// endedCall is a call that has nothing to do. No call has input, signals or a terminal.
type endedCall struct{}

func (endedCall) PID() int                            { return 0 }
func (endedCall) Input(context.Context, []byte) error { return provider.ErrInputClosed }
func (endedCall) CloseInput() error                   { return nil }
func (endedCall) Signal(provider.Signal) error        { return errors.ErrUnsupported }
func (endedCall) Resize(provider.WindowSize) error    { return errors.ErrUnsupported }
func (endedCall) Kill(context.Context) error          { return nil }
func (endedCall) Wait() provider.Exit                 { return provider.Exit{} }

// startCall runs the last of cmd's arguments in s, whose turn the result then has.
func (a *agent) startCall(s *shell, cmd provider.Command, stdout, stderr io.Writer) (proctable.Child, error) {
	if err := a.ensureProcess(s, cmd); err != nil {
		return nil, err
	}
	s.lastID++
	c := &shellCall{
		forker: a.forker, shell: s, id: s.lastID, done: make(chan struct{}),
		earlierJobs: childrenOf(s.process.pid), oomKillsAtStart: a.forker.oomKills(),
	}
	c.stopping, c.stop = context.WithCancel(context.Background())
	// The exports share the script's first line, so that an error has the line's right number.
	script := s.exportChanges(environment(a.defaults.Load(), cmd, *s.user)) + cmd.Args[len(cmd.Args)-1] + "\n"
	err := errors.Join(s.writeFile(c.file("sh"), []byte(script)), c.relay("out", stdout), c.relay("err", stderr))
	if err != nil {
		c.cleanUp()
		return nil, fmt.Errorf("prepare the shell's call: %w", err)
	}
	// With `command`, an error in the script does not make sh drop the line that follows.
	const format = "__sandbox_call=%d; \\command . %[2]ssh </dev/null >%[2]sout 2>%[2]serr\n\\__sandbox_report $? %[1]d\n"
	s.process.typeLines(fmt.Sprintf(format, c.id, s.path(c.file(""))))
	a.noteCommand()
	return c, nil
}

var shellName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// exportChanges returns commands that give the shell the variables which are new since its last call, such as the
// placeholders of a later egress policy.
func (s *shell) exportChanges(env map[string]string) string {
	var commands strings.Builder
	for name, value := range env {
		if old, had := s.env[name]; (!had || old != value) && shellName.MatchString(name) {
			fmt.Fprintf(&commands, "export %s='%s'; ", name, strings.ReplaceAll(value, "'", `'\''`))
		}
	}
	s.env = env
	return commands.String()
}

// file returns the name of one of the call's files in the shell's directory.
func (c *shellCall) file(kind string) string { return fmt.Sprint(c.id, ".", kind) }

// relay makes one of the call's FIFOs, and starts copying it.
func (c *shellCall) relay(kind string, to io.Writer) error {
	from, err := c.shell.openFIFO(c.file(kind), os.O_RDONLY)
	if err != nil {
		return err
	}
	writer, err := os.OpenFile(from.Name(), os.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		from.Close()
		return err
	}
	c.outputs, c.writers = append(c.outputs, from), append(c.writers, writer)
	c.relays.Add(1)
	go relayOutput(from, to, c.relays.Done)
	return nil
}

// cleanUp delivers the output so far, and removes the call's files.
func (c *shellCall) cleanUp() {
	c.stop()
	for i, output := range c.outputs {
		_ = output.SetReadDeadline(longAgo) // it may be closed already
		c.writers[i].Close()
	}
	c.relays.Wait()
	for _, kind := range []string{"sh", "out", "err"} {
		_ = unix.Unlink(c.shell.path(c.file(kind))) // a script may have removed it
	}
}

// Wait returns once the shell has reported on the call or has exited, and passes on the shell's turn.
func (c *shellCall) Wait() provider.Exit {
	defer close(c.done)
	defer func() { <-c.shell.turn }()
	defer c.cleanUp()
	exit, hasEnded := c.awaitReport(c.id, c.stopping.Done())
	if !hasEnded {
		stopped := c.interrupt()
		exit = provider.Killed(provider.SIGKILL)
		exit.Dir, exit.LostShell = stopped.Dir, stopped.LostShell
		return exit
	}
	looksKilled := exit.ExitCode == provider.Killed(provider.SIGKILL).ExitCode
	exit.OutOfMemory = looksKilled && c.forker.oomKills() > c.oomKillsAtStart
	return exit
}

// awaitReport waits for the report with an id, or for the shell's exit, unless it is told to give up first.
func (c *shellCall) awaitReport(id int, giveUp <-chan struct{}) (_ provider.Exit, hasEnded bool) {
	p := c.shell.process
	for {
		select {
		case report := <-p.reports:
			if report.id == id {
				return provider.Exit{ExitCode: report.status & 0xff, Dir: report.dir}, true
			}
		case <-p.exited:
			exit := p.exit
			exit.Dir = c.shell.lastDir()
			exit.LostShell = exit.Dir == ""
			return exit, true
		case <-giveUp:
			return provider.Exit{}, false
		}
	}
}

// Kill stops the call, and keeps the shell if that complies.
func (c *shellCall) Kill(ctx context.Context) error {
	c.stop()
	select {
	case <-c.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// interrupt has the shell drop the rest of the script, and ends the call's programs. Those first get SIGINT, as from a
// terminal, since only then does bash drop a command whose substitution was cut short.
func (c *shellCall) interrupt() provider.Exit {
	s, p := c.shell, c.shell.process
	_ = s.writeFile(c.file("stop"), nil) // without it, the shell is killed in the end
	defer os.Remove(s.path(c.file("stop")))
	defer c.signalPrograms(unix.SIGKILL)
	s.lastID++
	forPrograms := unix.SIGINT
	for wait := firstStopWait; ; wait *= 2 {
		// The shell's signals come first, so that it does not go on to the next command when a program dies.
		_ = p.Signal(provider.SIGINT) // it may have exited
		_ = p.Signal(provider.Signal(unix.SIGURG))
		if wait > stopGrace {
			_ = p.Signal(provider.SIGKILL)
		}
		c.signalPrograms(forPrograms)
		forPrograms = unix.SIGKILL
		p.typeLines(fmt.Sprintf("\n\\__sandbox_report 0 %d\n", s.lastID)) // an interrupt may have dropped the last one
		moment, cancel := context.WithTimeout(context.Background(), wait)
		exit, hasEnded := c.awaitReport(s.lastID, moment.Done())
		cancel()
		if hasEnded {
			return exit
		}
	}
}

// signalPrograms signals the shell's children that are the call's, the orphans that have the call's output, and all
// below those. It stops them all first, so that none sees another die and acts on that.
func (c *shellCall) signalPrograms(sig unix.Signal) {
	members := map[int]bool{}
	for grew := true; grew; {
		grew = false
		for _, pid := range newestPIDsFirst() {
			stat := readStat(pid)
			if !members[pid] && stat.IsAlive && (c.programs[pid] || members[stat.Parent] || c.started(pid, stat)) {
				_ = unix.Kill(pid, unix.SIGSTOP) // it may have just exited
				members[pid], grew = true, true
			}
		}
	}
	c.programs = members
	for _, each := range []unix.Signal{sig, unix.SIGCONT} {
		for pid := range members {
			_ = unix.Kill(pid, each) // likewise
		}
	}
}

// started reports whether the call itself started a process, which is the shell's child or an orphan.
func (c *shellCall) started(pid int, stat procstat.Stat) bool {
	if stat.Parent == c.shell.process.pid {
		return !slices.Contains(c.earlierJobs, pid)
	}
	if stat.Parent != os.Getpid() || pid == c.shell.process.pid {
		return false
	}
	for _, fd := range []string{"1", "2"} {
		target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%s", pid, fd)) // it may have no such stream
		if strings.HasPrefix(target, c.shell.path(c.file(""))) {
			return true
		}
	}
	return false
}

// childrenOf lists the children of a process that has one thread.
func childrenOf(parent int) (children []int) {
	listed, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", parent))
	if err != nil { // a kernel need not have that file
		return slices.DeleteFunc(newestPIDsFirst(), func(pid int) bool { return readStat(pid).Parent != parent })
	}
	for field := range strings.FieldsSeq(string(listed)) {
		pid, _ := strconv.Atoi(field) // the kernel has written a number
		children = append(children, pid)
	}
	return children
}
