//go:build linux

package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const controlFD = 3

// Run is the supervisor. It must be called from the main goroutine, and the
// process must exit when it returns.
func Run() error {
	if os.Getpid() != 1 {
		return errors.New("refusing to supervise outside a PID namespace")
	}
	runtime.LockOSThread() // so that onSpareThread never gets the main one, which cannot exit
	unix.CloseOnExec(controlFD)
	unix.Umask(0o022)
	control := os.NewFile(controlFD, "control")
	var plan Plan
	if err := json.NewDecoder(control).Decode(&plan); err != nil {
		return fmt.Errorf("read the plan: %w", err)
	}

	s := &stage{Plan: plan}
	ended := make(chan error, 2)
	go func() {
		_, err := io.Copy(io.Discard, control)
		ended <- err
	}()
	go func() { ended <- s.run() }()
	err := <-ended
	_ = unix.Kill(-1, unix.SIGKILL) // all of this namespace, and nothing else
	s.discardDisk()
	return err
}

func (s *stage) run() error {
	var runtimePID int
	start := func() error {
		return onSpareThread(func() (err error) {
			runtimePID, err = s.startRuntime()
			return err
		})
	}
	config := filepath.Join(Bundle, "config.json")
	configure := func() error { return os.WriteFile(config, s.Config, 0o644) }
	steps := []func() error{s.enter, s.build, configure, start}
	if s.StartEarly {
		steps = []func() error{s.enter, func() error { return unix.Mkfifo(config, 0o644) }, start, s.build, configure}
	}
	if s.Jail != nil {
		steps = []func() error{s.enter, s.furnishJail, start}
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	// The host must see the stream end when the guest does.
	if err := errors.Join(unix.Dup3(2, 0, 0), unix.Dup3(2, 1, 0)); err != nil {
		return err
	}
	return s.reap(runtimePID)
}

// onSpareThread runs work on a thread that ends with it, so it may be changed.
func onSpareThread(work func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		result <- work()
	}()
	return <-result
}

// startRuntime starts it inside the cgroups. The supervisor stays out of them,
// so that it is never throttled or killed with the guest.
func (s *stage) startRuntime() (pid int, err error) {
	attr := &syscall.ProcAttr{Dir: Stage, Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{}}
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
	if pid, err = syscall.ForkExec(s.Command[0], s.Command, attr); err != nil {
		return 0, fmt.Errorf("start %s: %w", filepath.Base(s.Command[0]), err)
	}
	return pid, nil
}

// reap returns when the runtime has failed, or the guest that it left has ended.
func (s *stage) reap(runtimePID int) error {
	guestPID := 0
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil, pid == guestPID:
			return nil //nolint:nilerr // ECHILD: nothing is left
		case pid != runtimePID:
		case status.Signaled():
			return fmt.Errorf("the runtime was killed by signal %d", status.Signal())
		case status != 0:
			return fmt.Errorf("the runtime exited with status %d", status.ExitStatus())
		case s.Jail != nil:
			return nil
		default:
			text, err := os.ReadFile(PIDFile)
			if err != nil {
				return err
			}
			if guestPID, err = strconv.Atoi(strings.TrimSpace(string(text))); err != nil {
				return err
			}
			if unix.Kill(guestPID, 0) != nil {
				return nil //nolint:nilerr // it has been reaped already
			}
		}
	}
}
