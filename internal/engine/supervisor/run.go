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
)

const (
	controlFD = 3
	// hostEndFD keeps the stream open for a will. Otherwise an agent would end before it, and
	// Firecracker would deadlock: it logs to the stream under a lock that its SIGPIPE handler takes.
	hostEndFD = 4
)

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
	plan, err := readPlan(control)
	if err != nil {
		return fmt.Errorf("read the library's plan: %w", err)
	}

	s := &stage{Plan: plan, helperEnded: make(chan unix.WaitStatus, 1), overlays: map[string]*overlay{}}
	s.outlastSignals()
	if plan.Will.Time > 0 {
		unix.CloseOnExec(hostEndFD)
	}
	if plan.Limiter != nil {
		unix.CloseOnExec(limiterFD)
	}
	if err := s.announce(); err != nil {
		return err
	}
	s.busy.Lock() // until the runtime has started
	s.ended = make(chan error, 3)
	go func() {
		s.serve()
		s.carryOutWill()
		s.ended <- nil
		control.Close()
	}()
	go func() { s.ended <- s.run() }()
	err = <-s.ended
	_ = unix.Kill(-1, unix.SIGKILL) // all of this namespace, and nothing else
	s.discardDisk()
	return err
}

// outlastSignals leaves it to the owner to end the sandbox in good order when a service manager
// signals every process. A jail's command inherits the ignoring, and so outlasts the signal too.
func (s *stage) outlastSignals() {
	signals := []os.Signal{unix.SIGTERM, unix.SIGINT, unix.SIGHUP}
	if s.Jail != nil {
		signal.Ignore(signals...)
		return
	}
	signal.Notify(make(chan os.Signal, 1), signals...)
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
		offer := func() error {
			go configure() //nolint:errcheck // the runtime then fails; and one that has died would never read it
			return nil
		}
		steps = []func() error{s.enter, func() error { return unix.Mkfifo(config, 0o644) }, start, s.build, offer}
	}
	if s.Jail != nil {
		steps = []func() error{s.enter, s.furnishJail, s.prepareShowing, start}
	}
	if s.OnlyChanges {
		steps = []func() error{s.enter, s.mountChanges, s.remountOverlays}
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
	if s.busy.Unlock(); s.OnlyChanges {
		select {}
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
