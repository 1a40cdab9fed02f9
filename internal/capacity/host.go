package capacity

import (
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// HostMemory returns the bytes of memory that this process's host, or its container, has in all and has free.
// Both are zero on a system that has no /proc.
func HostMemory() (total, available int64) {
	total = sumOfKeys("/proc/meminfo", "MemTotal:") << 10
	available = sumOfKeys("/proc/meminfo", "MemAvailable:") << 10
	own, _ := os.ReadFile("/proc/self/cgroup") // without it, no cgroup bounds the process
	for line := range strings.Lines(string(own)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || !path.IsAbs(fields[2]) {
			continue
		}
		layout, ok := memoryControllers[fields[1]]
		if !ok {
			continue
		}
		for dir := path.Join(layout.mount, fields[2]); strings.HasPrefix(dir, layout.mount); dir = path.Dir(dir) {
			text, _ := os.ReadFile(path.Join(dir, layout.limitFile)) // without it, this level has no limit
			limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
			if err != nil || limit > total {
				continue
			}
			total = limit
			available = min(available, limit-sumOfKeys(path.Join(dir, "memory.stat"), layout.usedKeys...))
		}
	}
	return total, available
}

// memoryControllers has the files of cgroup v2 and of v1, by the controller's name in /proc/self/cgroup.
var memoryControllers = map[string]struct {
	mount, limitFile string
	// usedKeys are the lines of memory.stat that count what cannot be reclaimed.
	usedKeys []string
}{
	"":       {"/sys/fs/cgroup", "memory.max", []string{"anon", "shmem", "slab_unreclaimable"}},
	"memory": {"/sys/fs/cgroup/memory", "memory.limit_in_bytes", []string{"total_rss", "total_shmem"}},
}

// sumOfKeys adds up the numbers that follow some keys in a file. What is missing counts as zero.
func sumOfKeys(file string, keys ...string) (total int64) {
	text, _ := os.ReadFile(file)
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) > 1 && slices.Contains(keys, fields[0]) {
			n, _ := strconv.ParseInt(fields[1], 10, 64)
			total += n
		}
	}
	return total
}

// hostRoom is like HostMemory, but leaves a reserve for the host's other programs.
func hostRoom() (room, total int64) {
	total, available := HostMemory()
	if total == 0 {
		return math.MaxInt64 / 2, 0
	}
	reserve := min(max(total/32, 128<<20), 1<<30)
	return available - reserve, total
}
