//go:build linux

package limiter

import (
	"bytes"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// negligibleCPU is too little processor time for a process to take more than a few MiB.
	negligibleCPU = 500 * time.Microsecond
	// maxIdleTime bounds how long a measure is trusted, since the kernel may gather pages into huge ones by itself.
	maxIdleTime = 10 * time.Second
)

// An activityTracker tells, much more cheaply than a meter, whether a sandbox can have changed since a moment. A
// sandbox cannot take memory without running, nor start a process or thread without using up an id.
type activityTracker struct {
	loadavg *os.File

	// The remaining fields are what Mark found.
	marked  time.Time
	lastID  int64
	pids    []int
	cpuTime time.Duration
}

// newActivityTracker returns a tracker that has no mark yet, and so is not idle.
func newActivityTracker() (*activityTracker, error) {
	loadavg, err := os.Open("/proc/loadavg")
	return &activityTracker{loadavg: loadavg}, err
}

// Mark notes the moment that IsIdle compares with. It must be called before the measurement that IsIdle is to keep
// valid.
func (a *activityTracker) Mark() {
	a.marked = time.Now()
	a.lastID = a.readLastID()
	a.pids = numbersIn("/proc")
	a.cpuTime = a.readCPUTime()
}

// IsIdle reports whether next to nothing has happened since Mark.
func (a *activityTracker) IsIdle() bool {
	if time.Since(a.marked) > maxIdleTime || a.readLastID() != a.lastID {
		return false
	}
	more := a.readCPUTime() - a.cpuTime
	return more >= 0 && more < negligibleCPU // more is negative when a process has gone
}

// readLastID returns the id that our PID namespace gave out last.
func (a *activityTracker) readLastID() int64 {
	var buffer [128]byte
	n, _ := unix.Pread(int(a.loadavg.Fd()), buffer[:], 0)
	line := bytes.TrimSpace(buffer[:max(n, 0)])
	return number(line[bytes.LastIndexByte(line, ' ')+1:])
}

// readCPUTime returns the processor time of the marked processes, other than this one.
func (a *activityTracker) readCPUTime() (total time.Duration) {
	self := os.Getpid()
	for _, pid := range a.pids {
		var spent unix.Timespec
		if pid != self && unix.ClockGettime(processClock(pid), &spent) == nil {
			total += time.Duration(spent.Nano())
		}
	}
	return total
}

// processClock is what clock_getcpuclockid(3) returns on Linux.
func processClock(pid int) int32 {
	const schedulerTime = 2
	return int32(^pid<<3 | schedulerTime)
}
