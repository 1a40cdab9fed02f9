//go:build linux

package supervisor

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// These tests reap every child of the test's process, so none of them may run in parallel.

// startShell starts a script as a child that only the supervisor reaps.
func startShell(t *testing.T, script string) (pid int) {
	pid, err := forkExec([]string{"/bin/sh", "-c", script}, &syscall.ProcAttr{Env: os.Environ()})
	require.NoError(t, err)
	return pid
}

// keepReaping gives s a jailed command that lasts until the test ends, and reaps its children meanwhile.
func keepReaping(t *testing.T, s *supervisor) {
	s.Jail = new(Jail)
	pid := startShell(t, "exec sleep 600")
	ended := make(chan error)
	go func() { ended <- s.reap(pid) }()
	t.Cleanup(func() {
		assert.NoError(t, unix.Kill(pid, unix.SIGKILL))
		assert.EqualError(t, <-ended, "the runtime was killed by signal 9")
	})
}

func TestReapReportsHowTheRuntimeEnded(t *testing.T) {
	s := newSupervisor(Plan{})
	assert.EqualError(t, s.reap(startShell(t, "exit 3")), "the runtime exited with status 3")
	assert.EqualError(t, s.reap(startShell(t, "kill -9 $$")), "the runtime was killed by signal 9")
	s.Jail = new(Jail)
	assert.NoError(t, s.reap(startShell(t, "exit 0")))
}

func TestReapCollectsOtherChildrenAndIgnoresTheirStatus(t *testing.T) {
	other := startShell(t, "exit 1")
	// A zombie can be signalled, so this loop ends only once the other child has been reaped.
	runtimePID := startShell(t, fmt.Sprintf("while kill -0 %d; do sleep 0.01; done", other))
	assert.NoError(t, newSupervisor(Plan{Jail: new(Jail)}).reap(runtimePID))
}

func TestTheExitArchiveGetsItsNameOnlyWhenComplete(t *testing.T) {
	succeed := []string{"/bin/sh", "-c", "printf files"}
	fail := []string{"/bin/sh", "-c", "printf files; exit 1"}
	quiet := []string{"/bin/sh", "-c", ":"}
	for name, c := range map[string]struct {
		isMarked   bool
		halt, dump []string
		want       []string
	}{
		"complete":       {true, quiet, succeed, []string{ExitArchiveFile}},
		"the dump fails": {true, quiet, fail, []string{ExitArchiveFile + PartSuffix}},
		"the halt fails": {true, []string{"/bin/sh", "-c", "exit 1"}, succeed, nil},
		"not wanted":     {false, quiet, succeed, nil},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSupervisor(Plan{Work: t.TempDir()})
			s.ExitSave = ExitSave{Mark: filepath.Join(t.TempDir(), "mark"), Time: time.Hour, Halt: c.halt, Dump: c.dump}
			if c.isMarked {
				require.NoError(t, os.WriteFile(s.ExitSave.Mark, nil, 0o600))
			}
			keepReaping(t, s)
			s.saveOnExit()
			names, err := fs.Glob(os.DirFS(s.Work), "*")
			require.NoError(t, err)
			assert.Equal(t, c.want, names)
			for _, name := range names {
				text, err := os.ReadFile(filepath.Join(s.Work, name))
				require.NoError(t, err)
				assert.Equal(t, "files", string(text))
			}
		})
	}
}

func TestALogKeepsItsStartAsOneLine(t *testing.T) {
	var log boundedLog
	fmt.Fprint(&log, "first\nsecond\n")
	assert.Equal(t, "first; second", log.line())
	n, err := log.Write(make([]byte, 2*maxLog))
	assert.NoError(t, err)
	assert.Equal(t, 2*maxLog, n, "a writer must not see that the rest is dropped")
	assert.Len(t, log, maxLog)
}
