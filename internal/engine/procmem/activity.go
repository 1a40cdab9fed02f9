//go:build linux

package procmem

import (
	"bytes"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// negligibleWork is too little processor time to take more than a few MiB in.
	negligibleWork = 500 * time.Microsecond
	// longestRest bounds how long a measure is trusted, since the kernel may gather pages into huge ones by itself.
	longestRest = 10 * time.Second
)

// An Activity tells, much more cheaply than a measure, whether a sandbox can have changed since a moment.
// It cannot take memory without running, nor start a process or thread without using up an id.
type Activity struct {
	loadavg *os.File

	marked time.Time
	lastID int64
	pids   []int
	work   time.Duration
}

// NewActivity returns one that has no mark yet, and so reports activity.
func NewActivity() (*Activity, error) {
	loadavg, err := os.Open("/proc/loadavg")
	return &Activity{loadavg: loadavg}, err
}

// Mark notes the moment. It must come before the measure that it is to vouch for.
func (a *Activity) Mark() {
	a.marked, a.lastID, a.pids = time.Now(), a.readLastID(), numbersIn("/proc")
	a.work = a.readWork()
}

// IsIdle reports whether next to nothing has happened since Mark.
func (a *Activity) IsIdle() bool {
	if time.Since(a.marked) > longestRest || a.readLastID() != a.lastID {
		return false
	}
	more := a.readWork() - a.work
	return more >= 0 && more < negligibleWork // it is negative when a process has gone
}

// readLastID returns the id that our PID namespace gave out last.
func (a *Activity) readLastID() int64 {
	var buffer [128]byte
	n, _ := unix.Pread(int(a.loadavg.Fd()), buffer[:], 0)
	line := bytes.TrimSpace(buffer[:max(n, 0)])
	return number(line[bytes.LastIndexByte(line, ' ')+1:])
}

// readWork returns the processor time of the marked processes, other than this one.
func (a *Activity) readWork() (total time.Duration) {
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
