//go:build linux

package guest

import (
	"os"
	"strconv"

	"github.com/sandbox/sandbox/internal/sys/procstat"
)

// A livingProcess is a process of the workload that has not exited.
type livingProcess struct {
	pid int
	procstat.Stat
}

// livingProcesses lists the processes of the workload.
func livingProcesses() []livingProcess { return livingIn("/proc") }

// livingIn lists the processes in the directory proc. It skips the agent, zombies, and the kernel's threads, which a
// microVM shows too. Those obey no signal, so a freeze would wait for them in vain.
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

// readStat returns the zero value for a process that has gone.
func readStat(pid int) procstat.Stat { return procstat.Read("/proc/" + strconv.Itoa(pid)) }
