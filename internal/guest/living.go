//go:build linux

package guest

import (
	"bytes"
	"os"
	"strconv"
	"strings"
)

// kernelThread is Linux's PF_KTHREAD.
const kernelThread = 0x200000

type procStat struct {
	pid, parent, session, residentPages int
	stopped                             bool
}

// livingProcesses lists the workload's.
func livingProcesses() []procStat {
	entries, _ := os.ReadDir("/proc") // what was read is still of use
	var living []procStat
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == os.Getpid() {
			continue
		}
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat") // it may have exited
		if p, ok := parseLiving(pid, stat); ok {
			living = append(living, p)
		}
	}
	return living
}

// parseLiving passes over zombies, and over the kernel's threads, which a microVM
// shows too. They obey no signal, so a freeze would wait for them in vain.
func parseLiving(pid int, stat []byte) (procStat, bool) {
	// The fields of proc_pid_stat(5) from the third on; the second may hold anything.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) < 22 {
		return procStat{}, false
	}
	field := func(number int) int {
		value, _ := strconv.Atoi(fields[number-3])
		return value
	}
	state, flags, threads := fields[0], field(9), field(20)
	if flags&kernelThread != 0 || (state == "Z" || state == "X") && threads <= 1 {
		return procStat{}, false
	}
	return procStat{pid: pid, parent: field(4), session: field(6), residentPages: field(24), stopped: strings.EqualFold(state, "T")}, true
}
