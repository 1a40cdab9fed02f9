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

// startRuntime starts it inside the cgroups. The supervisor stays out of them,
// so that it is never throttled or killed with the guest.
func (s *stage) startRuntime() (pid int, err error) {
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
			attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, int(cgroup.Fd())
		} else if _, err := cgroup.WriteString("0"); err != nil {
			return 0, err
		}
	}
	if err := s.startIntercepting(); err != nil {
		return 0, err
	}
	return start(s.Command, attr)
}

func start(command []string, attr *syscall.ProcAttr) (int, error) {
	pid, err := syscall.ForkExec(command[0], command, attr)
	if err != nil {
		return 0, fmt.Errorf("start %s: %w", filepath.Base(command[0]), err)
	}
	return pid, nil
}

func failureOf(what string, status unix.WaitStatus) error {
	switch {
	case status.Signaled():
		return fmt.Errorf("%s was killed by signal %d", what, status.Signal())
	case status != 0:
		return fmt.Errorf("%s exited with status %d", what, status.ExitStatus())
	}
	return nil
}

func guestPID() (int, error) {
	text, err := os.ReadFile(PIDFile)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

func (s *stage) offerUp(pid int) {
	if s.Expendable {
		_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("1000"), 0) // it may have ended
	}
}

// reaping keeps a child that has ended from being reaped, so that its id stays its own.
var reaping sync.Mutex

func (s *stage) reapOne() (pid int, status unix.WaitStatus, err error) {
	for pid == 0 && err == nil {
		if err = unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil); err == nil {
			reaping.Lock()
			if pid, err = unix.Wait4(-1, &status, unix.WNOHANG, nil); pid > 0 && pid == s.helper {
				s.helper = 0
				s.helperEnded <- status
			}
			reaping.Unlock()
		}
	}
	return pid, status, err
}

// reap returns when the runtime has failed, or the guest that it left has ended.
func (s *stage) reap(runtimePID int) error {
	guest := 0
	if s.Jail != nil {
		s.offerUp(runtimePID)
	}
	for {
		pid, status, err := s.reapOne()
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil, pid == guest:
			return nil //nolint:nilerr // ECHILD: nothing is left
		case pid != runtimePID:
		case status != 0:
			return failureOf("the runtime", status)
		case s.Jail != nil:
			return nil
		default:
			if guest, err = guestPID(); err != nil {
				return err
			}
			if s.offerUp(guest); unix.Kill(guest, 0) != nil {
				return nil //nolint:nilerr // it has been reaped already
			}
			if err := s.startLimiter(guest); err != nil {
				return err
			}
		}
	}
}

// runBeside runs a command outside the guest's cgroups.
func (s *stage) runBeside(ctx context.Context, command []string, output *os.File) error {
	logged, log, err := os.Pipe()
	if err != nil {
		return err
	}
	defer logged.Close()
	reaping.Lock()
	s.helper, err = start(command, &syscall.ProcAttr{Dir: Stage, Files: []uintptr{log.Fd(), output.Fd(), log.Fd()}})
	reaping.Unlock()
	if log.Close(); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() {
		reaping.Lock()
		defer reaping.Unlock()
		if s.helper != 0 {
			_ = unix.Kill(s.helper, unix.SIGKILL) // it may have just ended
		}
	})()
	var complaint head
	_, _ = io.Copy(&complaint, logged) // the status says how it went
	if err := failureOf(filepath.Base(command[0]), <-s.helperEnded); err != nil {
		return fmt.Errorf("%w: %s", err, complaint.line())
	}
	return nil
}
