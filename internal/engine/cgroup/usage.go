//go:build linux

package cgroup

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// OOMKills counts the processes that the kernel killed for lack of memory.
func (g *Group) OOMKills() int {
	if g.unified {
		live := g.sum(Memory, eventsFile, "oom_kill")
		if g.workDir == "" {
			return int(live)
		}
		return int(max(live, sumFile(filepath.Join(g.workDir, eventsFile), "oom_kill")))
	}
	return int(g.sum(Memory, "memory.oom_control", "oom_kill"))
}

// eventsFile has a v2 cgroup's count of kills.
const eventsFile = "memory.events"

// KeepEvents saves what [Group.OOMKills] needs of the v2 cgroup at dir. A sandbox's last process calls it, because
// systemd removes a scope's cgroups as soon as they are empty.
func KeepEvents(dir, workDir string) {
	if events, err := os.ReadFile(filepath.Join(dir, eventsFile)); err == nil {
		_ = os.WriteFile(filepath.Join(workDir, eventsFile), events, 0o600) // the error then only names no cause
	}
}

// Unreclaimable returns the bytes in use that the kernel cannot write out or drop: anonymous and shared memory.
func (g *Group) Unreclaimable() int64 {
	if g.unified {
		return g.sum(Memory, "memory.stat", "anon", "shmem")
	}
	return g.sum(Memory, "memory.stat", "total_rss", "total_shmem")
}

// NonCacheMemory returns the bytes in use, less the page cache. It includes the kernel's own memory, which a guest can
// make large, and of which the kernel could drop a part.
func (g *Group) NonCacheMemory() int64 {
	if g.unified {
		used := g.sum(Memory, "memory.current", "")
		return max(0, used-g.sum(Memory, "memory.stat", "active_file", "inactive_file"))
	}
	used := g.sum(Memory, "memory.usage_in_bytes", "")
	return max(0, used-g.sum(Memory, "memory.stat", "total_active_file", "total_inactive_file"))
}

// CPUTime returns the processor time that the group has used, or zero if no controller counts it.
func (g *Group) CPUTime() time.Duration {
	if g.unified {
		return time.Duration(g.sum(Memory, "cpu.stat", "usage_usec")) * time.Microsecond
	}
	return time.Duration(g.sum(cpuAccount, "cpuacct.usage", ""))
}

// sum adds up the values of some keys in a control file, whose lines have the form "key value". A number that stands
// alone on its line has the key "".
func (g *Group) sum(c Controller, file string, keys ...string) int64 {
	dir, ok := g.dirs[c]
	if !ok {
		return 0
	}
	return sumFile(filepath.Join(dir, file), keys...)
}

// sumFile is sum for the file at path.
func sumFile(path string, keys ...string) (total int64) {
	data, _ := os.ReadFile(path) // a group that has gone uses nothing
	for line := range strings.Lines(string(data)) {
		key, value, hasKey := strings.Cut(strings.TrimSpace(line), " ")
		if !hasKey {
			key, value = "", key
		}
		if slices.Contains(keys, key) {
			n, _ := strconv.ParseInt(value, 10, 64)
			total += n
		}
	}
	return total
}
