//go:build linux

package supervisor

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/sys/procstat"
	"github.com/sandbox/sandbox/internal/sys/procwatch"
	"github.com/sandbox/sandbox/provider"
)

// Usage returns what the sandbox uses. It reads the sandbox's cgroup or, for a controller that the cgroup lacks, its
// processes.
func (p *Process) Usage(group *cgroup.Group) provider.Usage {
	usage := provider.Usage{CPU: p.CPUTime(group), Memory: group.NonCacheMemory()}
	if usage.Memory > 0 {
		return usage
	}
	inFiles := p.memfdBytes()
	usage.Memory = inFiles
	for _, dir := range p.processDirs() {
		usage.Memory += processMemory(dir, inFiles == 0)
	}
	return usage
}

// CPUTime returns only the processor time of [Process.Usage].
func (p *Process) CPUTime(group *cgroup.Group) time.Duration {
	total := group.CPUTime()
	if total > 0 {
		return total
	}
	for _, dir := range p.processDirs() {
		total += procstat.Read(dir).CPU
	}
	return total
}

// processDirs returns the /proc directory of each process in the supervisor's PID namespace.
func (p *Process) processDirs() []string {
	dirs, _ := filepath.Glob(p.HostPath("/proc/[0-9]*")) // a supervisor that has gone has none
	return dirs
}

// IsDoomed reports whether the sandbox is about to end, because the supervisor has no child left, or it or a child has
// been killed.
func (p *Process) IsDoomed() bool {
	pids := append(procwatch.Children(p.pid), p.pid)
	return len(pids) == 1 || slices.ContainsFunc(pids, func(pid int) bool {
		return procstat.Read("/proc/" + strconv.Itoa(pid)).IsKilled
	})
}

// GuestInitPID returns the host's id for the first process of a guest that shares the host's kernel, or zero.
func (p *Process) GuestInitPID() int {
	for range 3 { // the process can be missed while it passes from the runtime to the supervisor
		for _, pid := range procwatch.Descendants(p.pid) {
			if procwatch.InnerPID(pid) == 1 {
				return pid
			}
		}
	}
	return 0
}

// memfdBytes returns the size of the memfd files that the supervisor's children have open. An engine keeps its guest's
// pages in such files, and no process need have mapped them.
func (p *Process) memfdBytes() (bytes int64) {
	seen := map[uint64]bool{}
	for _, pid := range procwatch.Children(p.pid) {
		descriptors, _ := filepath.Glob("/proc/" + strconv.Itoa(pid) + "/fd/*") // the pattern is valid
		for _, fd := range descriptors {
			if target, _ := os.Readlink(fd); !strings.HasPrefix(target, "/memfd:") {
				continue
			}
			var stat unix.Stat_t
			if unix.Stat(fd, &stat) != nil || seen[stat.Ino] {
				continue
			}
			seen[stat.Ino] = true
			bytes += stat.Blocks * 512
		}
	}
	return bytes
}

// processMemory returns the anonymous memory of the process whose /proc directory is dir and, if withShared is set,
// its shared memory. A page that several processes map is divided among them, unless the process forbids reading
// smaps_rollup.
func processMemory(dir string, withShared bool) (bytes int64) {
	text, err := os.ReadFile(dir + "/smaps_rollup")
	if err != nil {
		text, _ = os.ReadFile(dir + "/status")
	}
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(line, ":")
		isPrivate := key == "Pss_Anon" || key == "RssAnon"
		isShared := key == "Pss_Shmem" || key == "RssShmem"
		if isPrivate || isShared && withShared {
			kibibytes, _ := strconv.ParseInt(strings.TrimSpace(strings.TrimSuffix(value, "kB\n")), 10, 64)
			bytes += kibibytes << 10
		}
	}
	return bytes
}
