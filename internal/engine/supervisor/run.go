//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
)

const (
	// controlFD is the socket on which the plan, and then the requests, arrive.
	controlFD = 3
	// hostEndFD is a copy of the host's end of the stream, which keeps the stream open during a save on exit.
	// Otherwise an agent would end before the save, and Firecracker would deadlock: it logs to the stream under a
	// lock that its SIGPIPE handler takes.
	hostEndFD = 4
)

// Run is the main function of the supervisor's process. It must be called from the main goroutine, and the process
// must exit when it returns.
func Run() error {
	if os.Getpid() != 1 {
		return errors.New("refusing to supervise outside a PID namespace")
	}
	runtime.LockOSThread() // so that onDisposableThread never gets the main one, which cannot exit
	unix.CloseOnExec(controlFD)
	unix.Umask(0o022)
	control := os.NewFile(controlFD, "control")
	plan, err := readPlan(control)
	if err != nil {
		return fmt.Errorf("read the library's plan: %w", err)
	}

	s := newSupervisor(plan)
	s.ignoreStopSignals()
	if plan.ExitSave.Time > 0 {
		unix.CloseOnExec(hostEndFD)
	}
	if plan.Limiter != nil {
		unix.CloseOnExec(limiterFD)
	}
	if err := s.lockWorkDir(); err != nil {
		return err
	}
	s.requestMu.Lock() // run unlocks it, so that requests wait until the runtime has started
	go func() {
		s.serveOwners()
		s.saveOnExit()
		s.ended <- nil
		control.Close()
	}()
	go func() { s.ended <- s.run() }()
	err = <-s.ended
	_ = unix.Kill(-1, unix.SIGKILL) // every process of this PID namespace, and no other
	if plan.CgroupUnified && len(plan.Cgroups) > 0 {
		cgroup.KeepEvents(plan.Cgroups[0], plan.Work)
	}
	s.discardDisk()
	return err
}

// ignoreStopSignals leaves it to the owner to end the sandbox in good order when a service manager signals every
// process. A jail's command inherits the ignored signals, and so survives them too. Other runtimes must not inherit
// that, so for them the signals are caught and dropped.
func (s *supervisor) ignoreStopSignals() {
	signals := []os.Signal{unix.SIGTERM, unix.SIGINT, unix.SIGHUP}
	if s.Jail != nil {
		signal.Ignore(signals...)
		return
	}
	signal.Notify(make(chan os.Signal, 1), signals...)
}

// run carries out the plan, and then reaps children until the guest has ended. It is called with requestMu held, and
// unlocks it once requests can be served.
func (s *supervisor) run() error {
	for _, step := range s.startupSteps() {
		if err := step(); err != nil {
			return err
		}
	}
	// Standard input and output are the stream. Replace both, so that the host sees it end when the guest does.
	for _, fd := range []int{unix.Stdin, unix.Stdout} {
		if err := unix.Dup3(unix.Stderr, fd, 0); err != nil {
			return err
		}
	}
	s.requestMu.Unlock()
	if s.OnlyChanges {
		select {} // there is no guest, so only the owner ends this supervisor
	}
	return s.reap(s.runtimePID)
}

// startupSteps returns what the plan asks for at the start, in order.
func (s *supervisor) startupSteps() []func() error {
	start := func() error {
		return onDisposableThread(func() (err error) {
			s.runtimePID, err = s.startRuntime()
			return err
		})
	}
	config := filepath.Join(Bundle, "config.json")
	writeConfig := func() error { return os.WriteFile(config, s.Config, 0o644) }
	switch {
	case s.OnlyChanges:
		return []func() error{s.mountStage, s.mountChanges, s.remountOverlays}
	case s.Jail != nil:
		return []func() error{s.mountStage, s.buildJail, s.mountShowDir, start}
	case s.StartEarly:
		makeFIFO := func() error { return unix.Mkfifo(config, 0o644) }
		writeInBackground := func() error { // a runtime that has died would never open the FIFO
			go writeConfig() //nolint:errcheck // the runtime fails without its configuration
			return nil
		}
		return []func() error{s.mountStage, makeFIFO, start, s.build, writeInBackground}
	}
	return []func() error{s.mountStage, s.build, writeConfig, start}
}

// onDisposableThread runs work on a thread that ends afterwards, so work may change the thread's namespaces, cgroups
// or credentials.
func onDisposableThread(work func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		result <- work()
	}()
	return <-result
}
