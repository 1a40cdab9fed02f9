//go:build linux

package guest

import (
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// stdio holds both ends of a command's standard streams.
type stdio struct {
	// stdin, stdout and stderr are the agent's ends, which do not block. Each is nil if there is no such stream.
	// With a terminal, stdin and stdout are the same file.
	stdin, stdout, stderr *os.File
	terminal              bool
	// terminalPath names the command's end of a terminal.
	terminalPath string

	// childEnds become the command's descriptors 0, 1 and 2. childFDs lists each of those once, for closing.
	childEnds [3]uintptr
	childFDs  []int
	owner     identity
}

// openStdio opens a terminal or pipes, as cmd asks, for a command that will run as owner.
func openStdio(cmd provider.Command, owner identity) (*stdio, error) {
	s := &stdio{owner: owner, terminal: cmd.Terminal != nil}
	var err error
	if s.terminal {
		err = s.openTerminal(*cmd.Terminal)
	} else {
		err = s.openPipes(cmd.Input)
	}
	if err != nil {
		s.closeChildEnds()
		s.closeAgentEnds()
		return nil, fmt.Errorf("open standard streams: %w", err)
	}
	return s, nil
}

// openPipes opens a pipe for each stream. A command that takes no input reads /dev/null.
func (s *stdio) openPipes(input bool) (err error) {
	if input {
		s.stdin, err = s.openPipe(0)
	} else {
		s.childEnds[0], err = s.openForChild(os.DevNull)
	}
	if err != nil {
		return err
	}
	if s.stdout, err = s.openPipe(1); err != nil {
		return err
	}
	s.stderr, err = s.openPipe(2)
	return err
}

// openPipe opens a pipe for the command's descriptor number stream, and returns the agent's end.
func (s *stdio) openPipe(stream int) (*os.File, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	agentEnd, childEnd := ends[0], ends[1]
	if stream == 0 {
		agentEnd, childEnd = childEnd, agentEnd
	}
	s.childEnds[stream] = uintptr(childEnd)
	s.childFDs = append(s.childFDs, childEnd)
	s.giveToOwner(childEnd)
	err := unix.SetNonblock(agentEnd, true)
	return os.NewFile(uintptr(agentEnd), "pipe"), err
}

// giveToOwner lets a user other than root reopen a stream as /dev/stdout.
func (s *stdio) giveToOwner(fd int) {
	if s.owner.uid != 0 {
		_ = unix.Fchown(fd, s.owner.uid, -1) // the stream itself works regardless
	}
}

// openForChild opens a device as one of the command's ends.
func (s *stdio) openForChild(name string) (uintptr, error) {
	fd, err := unix.Open(name, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	s.childFDs = append(s.childFDs, fd)
	return uintptr(fd), nil
}

// openTerminal opens a pseudoterminal for all three streams.
func (s *stdio) openTerminal(size provider.WindowSize) error {
	master, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	s.stdout = os.NewFile(uintptr(master), "terminal")
	s.stdin = s.stdout
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return err
	}
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	if err != nil {
		return err
	}
	s.terminalPath = "/dev/pts/" + strconv.Itoa(int(number))
	slave, err := s.openForChild(s.terminalPath)
	if err != nil {
		return err
	}
	s.childEnds = [3]uintptr{slave, slave, slave}
	s.giveToOwner(int(slave))
	return s.resize(size)
}

func (s *stdio) resize(size provider.WindowSize) error {
	return withFD(s.stdout, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Cols})
	})
}

func (s *stdio) closeChildEnds() {
	for _, fd := range s.childFDs {
		unix.Close(fd)
	}
}

func (s *stdio) closeAgentEnds() {
	for _, file := range []*os.File{s.stdin, s.stdout, s.stderr} {
		file.Close() // harmless on nil
	}
}

// withFD calls use with a file's descriptor. Unlike [os.File.Fd], it leaves the file non-blocking.
func withFD(file *os.File, use func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if controlErr := raw.Control(func(fd uintptr) { err = use(int(fd)) }); controlErr != nil {
		return controlErr
	}
	return err
}
