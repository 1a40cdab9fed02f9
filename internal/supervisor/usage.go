//go:build linux

package supervisor

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/cgroup"
	"github.com/sandbox/sandbox/provider"
)

// tick is the unit of times in /proc.
const tick = 10 * time.Millisecond

// Usage comes from the sandbox's cgroup or, for what that lacks, from its processes.
func (p *Process) Usage(group *cgroup.Group) provider.Usage {
	usage := provider.Usage{CPU: group.CPUTime(), Memory: group.Held()}
	if usage.CPU > 0 && usage.Memory > 0 {
		return usage
	}
	var sum provider.Usage
	processes, _ := filepath.Glob(p.HostPath("/proc/[0-9]*")) // one that has gone uses nothing
	for _, dir := range processes {
		stat, _ := os.ReadFile(dir + "/stat")
		// From the third field of proc_pid_stat(5) on: its own times and its reaped children's.
		if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) > 14 {
			for _, field := range fields[11:15] {
				sum.CPU += time.Duration(number(field)) * tick
			}
		}
		if usage.Memory == 0 {
			sum.Memory += ownMemory(dir)
		}
	}
	if usage.CPU > 0 {
		sum.CPU = usage.CPU
	}
	sum.Memory += usage.Memory
	return sum
}

// ownMemory splits shared pages among their users, unless the process keeps that from being read.
func ownMemory(dir string) (bytes int64) {
	text, err := os.ReadFile(dir + "/smaps_rollup")
	if err != nil {
		text, _ = os.ReadFile(dir + "/status")
	}
	for line := range strings.Lines(string(text)) {
		switch key, value, _ := strings.Cut(line, ":"); key {
		case "Pss_Anon", "Pss_Shmem", "RssAnon", "RssShmem":
			bytes += number(strings.TrimSuffix(value, "kB\n")) << 10
		}
	}
	return bytes
}

func number(text string) int64 {
	n, _ := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	return n
}
