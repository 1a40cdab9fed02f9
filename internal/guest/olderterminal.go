//go:build linux

package guest

import (
	"cmp"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// This file makes up for the terminals of gVisor's releases before June 2026.

// kernelKeepsSignalKeys reports whether Ctrl-C both sends its signal and stays in the input. Such a kernel also sends
// the signal to a program that has turned signals off.
var kernelKeepsSignalKeys = sync.OnceValue(func() bool {
	trial, err := openStdio(provider.Command{Terminal: new(provider.WindowSize)}, identity{})
	if err != nil {
		return false
	}
	defer trial.closeAgentEnds()
	defer trial.closeChildEnds()
	const ctrlC = 'C' & 0x1f
	if _, err := trial.stdin.Write([]byte{ctrlC, '\n'}); err != nil {
		return false
	}
	line := make([]byte, 2)
	_, _ = unix.Read(int(trial.childEnds[0]), line) // a failure counts as no
	return line[0] == ctrlC
})

// typeForOlderKernel types a signal key where kernelKeepsSignalKeys holds.
func (s *stdio) typeForOlderKernel(key byte, settings *unix.Termios) (int, error) {
	keys := []byte{key}
	switch {
	case settings.Lflag&unix.ISIG == 0:
		withoutKeys := *settings
		for _, index := range signalKeyIndexes {
			withoutKeys.Cc[index] = 0
		}
		s.applySettings(&withoutKeys)
		defer s.restoreSignalKeys(settings)
	case settings.Lflag&unix.ICANON != 0:
		keys = append(keys, settings.Cc[unix.VERASE])
	}
	n, err := s.stdin.Write(keys)
	return min(n, 1), err
}

// restoreSignalKeys puts back the signal keys of earlier, and keeps what else the program has set since.
func (s *stdio) restoreSignalKeys(earlier *unix.Termios) {
	now, err := s.settings()
	if err != nil {
		return
	}
	for _, index := range signalKeyIndexes {
		now.Cc[index] = cmp.Or(now.Cc[index], earlier.Cc[index])
	}
	s.applySettings(now)
}

// applySettings changes the terminal's settings, unless it has been closed.
func (s *stdio) applySettings(settings *unix.Termios) {
	_ = withFD(s.stdin, func(fd int) error { return unix.IoctlSetTermios(fd, unix.TCSETS, settings) })
}

// signalResize sends SIGWINCH to each process whose input is the terminal. The agent cannot ask which of those are in
// the foreground.
func (s *stdio) signalResize() {
	for _, p := range livingProcesses() {
		if input, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/0", p.pid)); input == s.terminalPath {
			_ = unix.Kill(p.pid, unix.SIGWINCH) // the process may have exited
		}
	}
}
