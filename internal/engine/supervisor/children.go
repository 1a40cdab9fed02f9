//go:build linux

package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// startRuntime starts the plan's Command inside the sandbox's cgroups. The supervisor stays out of them, so that it is
// never throttled or killed with the guest. startRuntime must run under onDisposableThread, because on cgroup v1 it
// moves its own thread into the cgroups, for the child to inherit.
func (s *supervisor) startRuntime() (pid int, err error) {
	attr := &syscall.ProcAttr{Dir: Stage, Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{}}
	if s.ForCRIU {
		attr.Files = append(attr.Files, 0, 1, 2)
	}
	if s.Jail != nil {
		s.jailProcess(attr)
	}
	for _, cgroup := range s.cgroups {
		defer cgroup.Close()
		if s.CgroupUnified {
			attr.Sys.UseCgroupFD = true
			attr.Sys.CgroupFD = int(cgroup.Fd())
		} else if _, err := cgroup.WriteString("0"); err != nil {
			return 0, err
		}
	}
	if s.FileHandles {
		skipLowPIDs()
	}
	if err := s.startInterceptor(); err != nil {
		return 0, err
	}
	return forkExec(s.Command, attr)
}

// skipLowPIDs gives the guest's processes ids in this namespace that are far from the ids in their own. CRIU mixes the
// two up when it dumps a zombie, and fails if the parent's inner id is the outer id of the guest's first process.
func skipLowPIDs() {
	const belowLowestPIDMax = "32000"
	_ = os.WriteFile("/proc/sys/kernel/ns_last_pid", []byte(belowLowestPIDMax), 0) // a kernel without it cannot run CRIU
}

// forkExec starts command, and leaves the child for reapOne to collect.
func forkExec(command []string, attr *syscall.ProcAttr) (int, error) {
	pid, err := syscall.ForkExec(command[0], command, attr)
	if err != nil {
		return 0, fmt.Errorf("start %s: %w", filepath.Base(command[0]), err)
	}
	return pid, nil
}

// exitError describes how the program called what ended. It returns nil for a success.
func exitError(what string, status unix.WaitStatus) error {
	switch {
	case status.Signaled():
		return fmt.Errorf("%s was killed by signal %d", what, status.Signal())
	case status != 0:
		return fmt.Errorf("%s exited with status %d", what, status.ExitStatus())
	}
	return nil
}

// guestPID returns the id of the guest's first process, which the runtime has written to [PIDFile].
func guestPID() (int, error) {
	text, err := os.ReadFile(PIDFile)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// preferForOOMKill makes pid the first choice of the host's OOM killer, if the plan is Expendable.
func (s *supervisor) preferForOOMKill(pid int) {
	if s.Expendable {
		_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("1000"), 0) // the process may have ended
	}
}

// reapMu is held while a child is reaped. Holding it keeps a child that has ended from being reaped, so that the
// child's id cannot pass to another process. It also guards supervisor.helperPID.
var reapMu sync.Mutex

// reapOne waits for any child to end, and reaps it. It passes a helper's status on to runHelper.
func (s *supervisor) reapOne() (pid int, status unix.WaitStatus, err error) {
	for {
		// WNOWAIT leaves the child unreaped, so that this wait need not hold reapMu.
		if err := unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil); err != nil {
			return 0, 0, err
		}
		pid, status, err = s.reapEnded()
		if pid != 0 || err != nil {
			return pid, status, err
		}
	}
}

// reapEnded reaps a child that has already ended. It returns a pid of zero if there is none.
func (s *supervisor) reapEnded() (pid int, status unix.WaitStatus, err error) {
	reapMu.Lock()
	defer reapMu.Unlock()
	pid, err = unix.Wait4(-1, &status, unix.WNOHANG, nil)
	if pid > 0 && pid == s.helperPID {
		s.helperPID = 0
		s.helperEnded <- status
	}
	return pid, status, err
}

// reap collects every child and orphan, as process 1 must. It returns when the runtime has failed, when a jailed
// command has ended, or when the guest has ended. An OCI runtime exits as soon as it has started the guest, whose
// first process then becomes the supervisor's child.
func (s *supervisor) reap(runtimePID int) error {
	initPID := 0 // the guest's first process, once the runtime has exited
	if s.Jail != nil {
		s.preferForOOMKill(runtimePID)
	}
	for {
		pid, status, err := s.reapOne()
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil, pid == initPID:
			return nil //nolint:nilerr // ECHILD means that no child is left
		case pid != runtimePID:
			continue
		case status != 0:
			return exitError("the runtime", status)
		case s.Jail != nil:
			return nil
		}
		if initPID, err = guestPID(); err != nil {
			return err
		}
		runtimePID = 0 // the id may pass to another process
		close(s.guestStarted)
		s.preferForOOMKill(initPID)
		if unix.Kill(initPID, 0) != nil {
			return nil //nolint:nilerr // the guest ended first, and has been reaped already
		}
		if err := s.startLimiter(initPID); err != nil {
			return err
		}
	}
}

// runHelper runs a command outside the guest's cgroups, and kills it if ctx ends. The caller must hold requestMu,
// since there is one helper at a time, and reap must be running.
func (s *supervisor) runHelper(ctx context.Context, command []string, output *os.File) error {
	logReader, logWriter, err := os.Pipe()
	if err != nil {
		return err
	}
	defer logReader.Close()
	attr := &syscall.ProcAttr{Dir: Stage, Files: []uintptr{logWriter.Fd(), output.Fd(), logWriter.Fd()}}
	reapMu.Lock()
	s.helperPID, err = forkExec(command, attr)
	reapMu.Unlock()
	logWriter.Close()
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, s.killHelper)
	defer stop()
	var log boundedLog
	_, _ = io.Copy(&log, logReader) // the exit status reports any failure
	status := <-s.helperEnded
	if err := exitError(filepath.Base(command[0]), status); err != nil {
		return fmt.Errorf("%w: %s", err, log.line())
	}
	return nil
}

// killHelper kills the process of runHelper, unless it has been reaped.
func (s *supervisor) killHelper() {
	reapMu.Lock()
	defer reapMu.Unlock()
	if s.helperPID != 0 {
		_ = unix.Kill(s.helperPID, unix.SIGKILL) // the helper may have just ended
	}
}
