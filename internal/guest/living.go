//go:build linux

package guest

import (
	"os"
	"strconv"

	"github.com/sandbox/sandbox/internal/sys/procstat"
)

type livingProcess struct {
	pid int
	procstat.Stat
}

// livingProcesses lists the workload's.
func livingProcesses() []livingProcess { return livingIn("/proc") }

// livingIn passes over zombies, and over the kernel's threads, which a microVM
// shows too. They obey no signal, so a freeze would wait for them in vain.
func livingIn(proc string) []livingProcess {
	entries, _ := os.ReadDir(proc) // what was read is still of use
	var living []livingProcess
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == os.Getpid() {
			continue
		}
		if stat := procstat.Read(proc + "/" + entry.Name()); stat.IsAlive && !stat.IsKernelThread {
			living = append(living, livingProcess{pid, stat})
		}
	}
	return living
}
