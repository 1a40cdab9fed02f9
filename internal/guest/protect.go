//go:build linux

package guest

import (
	"fmt"
	"math"
	"os"
	"os/signal"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// spareThreads are started ahead of need, because the Go runtime aborts if it
// cannot start one, and the workload may have used up the process limit.
const spareThreads = 6

// fatalSignals would end or stop a Go program. Its runtime drops the others.
var fatalSignals = []os.Signal{
	unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT, unix.SIGBUS, unix.SIGFPE, unix.SIGSEGV,
	unix.SIGPIPE, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU, unix.SIGSYS,
}

// hide keeps our memory and descriptors even from root in the guest.
func hide() error {
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("hide from the workload: %w", err)
	}
	return nil
}

func protectSelf() error {
	if err := hide(); err != nil {
		return err
	}
	// Handled rather than ignored, since children would inherit the ignoring. Each takes two switches of thread to ask for.
	signal.Notify(make(chan os.Signal, 1), fatalSignals...)
	// An engine may have passed descriptors on. Those that have no such call pass none.
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	unix.Umask(0o022)
	runtime.GOMAXPROCS(2)
	go startSpareThreads()
	return nil
}

func startSpareThreads() {
	var started sync.WaitGroup
	started.Add(spareThreads)
	for range spareThreads {
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			started.Done()
			started.Wait()
		}()
	}
}
