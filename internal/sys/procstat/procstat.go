// Package procstat reads a process's line in /proc, as proc_pid_stat(5) describes it.
package procstat

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"time"
)

// tick is the unit of the times in a stat file.
const tick = 10 * time.Millisecond

// These are Linux's PF_SIGNALED and PF_KTHREAD, and SIGKILL's bit among the pending signals.
const (
	signalled    = 0x400
	kernelThread = 0x200000
	killPending  = 1 << 8
)

// A Stat is what the stat file says about a process. It is zero for a process that has gone.
type Stat struct {
	Parent, Session, ResidentPages int
	CPU                            time.Duration // used by the process and by its reaped children
	Started                        time.Duration // since the boot
	IsAlive                        bool          // some thread of the process has not exited
	IsStopped                      bool
	IsKilled                       bool // a fatal signal is on its way, or has arrived
	IsKernelThread                 bool
}

// Read returns the Stat of the process whose directory in /proc is dir.
func Read(dir string) Stat {
	line, _ := os.ReadFile(dir + "/stat") // the process may have exited
	return parse(line)
}

// parse decodes the line of a stat file. It numbers the fields as the manual page does, from 1.
func parse(line []byte) Stat {
	// These are the fields from the third on, since the second, the process's name, may hold anything.
	fields := strings.Fields(string(line[bytes.LastIndexByte(line, ')')+1:]))
	if len(fields) < 31-2 {
		return Stat{}
	}
	field := func(number int) int {
		value, _ := strconv.Atoi(fields[number-3])
		return value
	}
	state := fields[0]
	flags := field(9)
	threads := field(20)
	pending := field(31)
	return Stat{
		Parent: field(4), Session: field(6), ResidentPages: field(24),
		CPU:            time.Duration(field(14)+field(15)+field(16)+field(17)) * tick,
		Started:        time.Duration(field(22)) * tick,
		IsAlive:        state != "Z" && state != "X" || threads > 1,
		IsStopped:      strings.EqualFold(state, "T"),
		IsKilled:       flags&signalled != 0 || pending&killPending != 0,
		IsKernelThread: flags&kernelThread != 0,
	}
}
