//go:build linux

package guest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/provider"
)

// A long-lived shell is an interactive one, which outlasts errors and interrupts. The agent types two lines for each
// call: one that reads the script from a file, with FIFOs of the call's own as its output, and one that reports the
// status. shellLibrary has the functions for that, and shellcall.go the calls.

// shellsDir has a directory for each shell.
const shellsDir = "/dev/.sandbox-shells"

// maxShells bounds the names that the agent remembers.
const maxShells = 256

// shells are a guest's long-lived shells.
type shells struct {
	// mu guards the rest.
	mu     sync.Mutex
	byName map[string]*shell
	// started counts the shells so far, and so names their directories.
	started int
}

// A shell is one name. It has one process after another, if scripts end them.
type shell struct {
	dir string
	// turn is held from the start of a call to its end, and guards the fields below it. Waiting for it can be given up.
	turn chan struct{}
	// isEnded says that the shell has been closed, and is no longer in byName.
	isEnded bool

	// user is nil until the first call.
	user     *identity
	userName string
	// process is nil until the first call, and earlier has those before it, whose jobs may still run.
	process *shellProcess
	earlier []process
	// env holds the variables that the last call came with.
	env map[string]string
	// lastID numbers the calls, and the requests for a status.
	lastID int
}

// A shellProcess is a running bash or sh.
type shellProcess struct {
	*child
	// reports yields each status that the shell writes.
	reports chan shellReport
	// exited is closed once exit is set.
	exited chan struct{}
	exit   provider.Exit
}

// A shellReport is what `__sandbox_report` writes.
type shellReport struct {
	id, status int
	dir        string
}

// take returns the shell of that name, once it is the caller's turn.
func (all *shells) take(ctx context.Context, name string) (*shell, error) {
	for {
		s, err := all.find(name)
		if err != nil {
			return nil, err
		}
		select {
		case s.turn <- struct{}{}:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if !s.isEnded {
			return s, nil
		}
		<-s.turn
	}
}

func (all *shells) find(name string) (*shell, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if s := all.byName[name]; s != nil {
		return s, nil
	}
	if len(all.byName) >= maxShells {
		return nil, fmt.Errorf("%w: the sandbox has %d shells", provider.ErrLimit, maxShells)
	}
	if all.byName == nil {
		all.byName = map[string]*shell{}
	}
	all.started++
	all.byName[name] = &shell{dir: fmt.Sprint(shellsDir, "/", all.started), turn: make(chan struct{}, 1)}
	return all.byName[name], nil
}

// spawnInShell starts a call, or ends the shell.
func (a *agent) spawnInShell(
	ctx context.Context, cmd provider.Command, stdout, stderr io.Writer,
) (child proctable.Child, _ error) {
	s, err := a.shells.take(ctx, cmd.Shell.Name)
	if err != nil {
		return nil, err
	}
	err = a.barrier.run(ctx, func() (err error) {
		if cmd.Shell.Ends {
			child = endedCall{}
			return a.endShell(ctx, cmd.Shell.Name, s)
		}
		child, err = a.startCall(s, cmd, stdout, stderr)
		return err
	})
	if err != nil || cmd.Shell.Ends {
		<-s.turn
	}
	return child, err
}

func (a *agent) endShell(ctx context.Context, name string, s *shell) error {
	if s.process != nil {
		s.earlier = append(s.earlier, s.process.process)
	}
	for _, p := range s.earlier {
		if err := a.forker.killTree(ctx, p); err != nil {
			return err
		}
	}
	a.shells.mu.Lock()
	defer a.shells.mu.Unlock()
	delete(a.shells.byName, name)
	s.isEnded = true
	return os.RemoveAll(s.dir)
}

func (s *shell) path(name string) string { return s.dir + "/" + name }

// These files are in a shell's directory. shellLibrary knows their names too.
const (
	libraryFile = "library"
	reportsFile = "reports"
	// A shell that exits leaves a script in stateFile that makes another like it, and then its directory in lastDirFile.
	stateFile   = "state"
	lastDirFile = "dir"
)

// lastDir returns the directory of a shell that has exited, or "" if it left no state.
func (s *shell) lastDir() string {
	dir, _ := os.ReadFile(s.path(lastDirFile)) // a shell that was killed has left none
	return string(dir)
}

// ensureProcess starts a process unless one is running. It goes on from the last one's state, if there is any.
func (a *agent) ensureProcess(s *shell, cmd provider.Command) error {
	if s.process != nil && !s.process.hasExited() {
		return nil
	}
	if s.user == nil {
		user, err := a.defaults.Load().resolveUser(cmd.User)
		if err != nil {
			return err
		}
		s.user, s.userName = &user, cmd.User
	}
	lastDir := s.lastDir()
	if _, err := os.Stat(lastDir); err == nil {
		cmd.Dir = lastDir
	}
	reports, err := s.prepareDir(lastDir != "")
	if err != nil {
		return fmt.Errorf("prepare the shell: %w", err)
	}
	c, err := a.startShellProcess(provider.Command{Env: cmd.Env, Dir: cmd.Dir, User: s.userName, Input: true})
	if err != nil {
		reports.Close()
		return err
	}
	if s.process != nil {
		s.earlier = append(s.earlier, s.process.process)
	}
	p := &shellProcess{child: c, reports: make(chan shellReport), exited: make(chan struct{})}
	s.process = p
	s.env = environment(a.defaults.Load(), cmd, *s.user)
	go p.readReports(reports)
	go func() {
		defer reports.Close()
		p.exit = c.Wait()
		close(p.exited)
	}()
	p.typeLines(fmt.Sprintf("__sandbox=%s; . %s; . %s\n", s.dir, s.path(libraryFile), s.path(stateFile)))
	return nil
}

// prepareDir makes the files of a new process, and returns the agent's end of reportsFile.
func (s *shell) prepareDir(keepsState bool) (*os.File, error) {
	if err := os.MkdirAll(s.dir, 0o755); err != nil {
		return nil, err
	}
	files := map[string][]byte{libraryFile: []byte(shellLibrary), lastDirFile: nil}
	if !keepsState {
		files[stateFile] = nil
	}
	for name, text := range files {
		if err := s.writeFile(name, text); err != nil {
			return nil, err
		}
	}
	os.Remove(s.path(reportsFile))
	return s.openFIFO(reportsFile, os.O_RDWR) // as a writer too, so that it has no end
}

// writeFile makes a file that only the shell's user can use.
func (s *shell) writeFile(name string, text []byte) error {
	if err := os.WriteFile(s.path(name), text, 0o600); err != nil {
		return err
	}
	return s.giveToUser(name)
}

// openFIFO is like writeFile, and returns the agent's end.
func (s *shell) openFIFO(name string, flag int) (*os.File, error) {
	if err := unix.Mkfifo(s.path(name), 0o600); err != nil {
		return nil, os.NewSyscallError("mkfifo", err)
	}
	if err := s.giveToUser(name); err != nil {
		return nil, err
	}
	return os.OpenFile(s.path(name), flag|unix.O_NONBLOCK, 0)
}

func (s *shell) giveToUser(name string) error {
	if s.user.uid == 0 {
		return nil
	}
	return os.Lchown(s.path(name), s.user.uid, -1)
}

// startShellProcess starts bash, or else sh. Neither reads a file of the user's, or does job control.
func (a *agent) startShellProcess(cmd provider.Command) (*child, error) {
	cmd.Args = []string{"bash", "--norc", "--noprofile", "--noediting", "+o", "history", "+m", "+H", "-i"}
	c, err := a.startChild(cmd, io.Discard, io.Discard)
	if errors.Is(err, provider.ErrCommandNotFound) {
		// Without -I, BusyBox takes a read that a signal interrupts for the end of its input.
		cmd.Args = []string{"sh", "-i", "-I", "+m"}
		return a.startChild(cmd, io.Discard, io.Discard)
	}
	return c, err
}

func (p *shellProcess) hasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// typeLines gives the shell more to read. One that has exited, or has stopped reading, shows in its call.
func (p *shellProcess) typeLines(lines string) {
	ctx, cancel := context.WithTimeout(context.Background(), stopGrace)
	defer cancel()
	_ = p.Input(ctx, []byte(lines))
}

// readReports passes on each report, which is an id, a status and a directory, and ends in a NUL.
func (p *shellProcess) readReports(from io.Reader) {
	for r := bufio.NewReaderSize(from, 2*unix.PathMax); ; {
		record, err := r.ReadSlice(0)
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return
		}
		fields := strings.SplitN(strings.TrimSuffix(string(record), "\x00"), " ", 3)
		if len(fields) < 3 {
			continue
		}
		id, _ := strconv.Atoi(fields[0])     // zero is no call's
		status, _ := strconv.Atoi(fields[1]) // the shell has written a number
		select {
		case p.reports <- shellReport{id, status, fields[2]}:
		case <-p.exited:
			return
		}
	}
}
