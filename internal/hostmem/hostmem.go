// Package hostmem says how much memory this process's host, or container, has.
package hostmem

import (
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Read returns zeros on a system that has no /proc.
func Read() (total, available int64) {
	const top = "/sys/fs/cgroup"
	total, available = sum("/proc/meminfo", "MemTotal:")<<10, sum("/proc/meminfo", "MemAvailable:")<<10
	own, _ := os.ReadFile("/proc/self/cgroup") // then nothing bounds it
	for line := range strings.Lines(string(own)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || !path.IsAbs(fields[2]) {
			continue
		}
		mount, limitFile, keys := top, "memory.max", []string{"anon", "shmem", "slab_unreclaimable"}
		if fields[1] == "memory" {
			mount, limitFile, keys = top+"/memory", "memory.limit_in_bytes", []string{"total_rss", "total_shmem"}
		} else if fields[1] != "" {
			continue
		}
		for dir := path.Join(mount, fields[2]); strings.HasPrefix(dir, mount); dir = path.Dir(dir) {
			text, _ := os.ReadFile(path.Join(dir, limitFile)) // as above
			if limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil && limit <= total {
				total, available = limit, min(available, limit-sum(path.Join(dir, "memory.stat"), keys...))
			}
		}
	}
	return total, available
}

func sum(file string, keys ...string) (total int64) {
	text, _ := os.ReadFile(file) // what is missing counts as zero
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) > 1 && slices.Contains(keys, fields[0]) {
			n, _ := strconv.ParseInt(fields[1], 10, 64)
			total += n
		}
	}
	return total
}
