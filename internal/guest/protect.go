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

// fatalSignals are the signals that would end or stop a Go program. The runtime drops the others.
var fatalSignals = []os.Signal{
	unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT, unix.SIGBUS, unix.SIGFPE,
	unix.SIGSEGV, unix.SIGPIPE, unix.SIGTERM, unix.SIGSTKFLT, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU, unix.SIGSYS,
}

// makeUndumpable keeps even root in the workload from reading the agent's memory and descriptors.
func makeUndumpable() error {
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("hide the agent from the workload: %w", err)
	}
	return nil
}

// protectSelf keeps the workload from ending the agent by accident, and from inheriting anything of the agent's.
func protectSelf() error {
	if err := makeUndumpable(); err != nil {
		return err
	}
	// The signals are handled rather than ignored, since children inherit an ignored signal. Only the fatal ones are
	// listed, since Notify takes two thread switches for each signal.
	signal.Notify(make(chan os.Signal, 1), fatalSignals...)
	// An engine may have passed descriptors on. The engines whose kernels lack this call pass none.
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	unix.Umask(0o022)
	runtime.GOMAXPROCS(2)
	go startSpareThreads()
	return nil
}

// startSpareThreads makes the runtime start spareThreads threads, by occupying that many at the same time.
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
