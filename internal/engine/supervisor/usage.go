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

// Usage comes from the sandbox's cgroup or, for what that lacks, from its processes.
func (p *Process) Usage(group *cgroup.Group) provider.Usage {
	usage := provider.Usage{CPU: p.CPUTime(group), Memory: group.Held()}
	if usage.Memory > 0 {
		return usage
	}
	inFiles := p.memoryFiles()
	usage.Memory = inFiles
	for _, dir := range p.processDirs() {
		usage.Memory += ownMemory(dir, inFiles == 0)
	}
	return usage
}

// CPUTime is the processor time of [Process.Usage] alone.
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

func (p *Process) processDirs() []string {
	dirs, _ := filepath.Glob(p.HostPath("/proc/[0-9]*")) // one that has gone uses nothing
	return dirs
}

// IsDoomed reports whether the supervisor, or a process that it started, has been killed.
func (p *Process) IsDoomed() bool {
	pids := append(procwatch.Children(p.cmd.Process.Pid), p.cmd.Process.Pid)
	return len(pids) == 1 || slices.ContainsFunc(pids, func(pid int) bool {
		return procstat.Read("/proc/" + strconv.Itoa(pid)).IsKilled
	})
}

// GuestInit returns the host's number for the first process of a guest that shares its kernel, or zero.
func (p *Process) GuestInit() int {
	for range 3 { // it passes from the runtime to the supervisor, and can be missed just then
		for _, pid := range procwatch.Descendants(p.cmd.Process.Pid) {
			if procwatch.InnerPID(pid) == 1 {
				return pid
			}
		}
	}
	return 0
}

// memoryFiles measures those in which an engine keeps its guest's pages, which no process need have mapped.
func (p *Process) memoryFiles() (bytes int64) {
	seen := map[uint64]bool{}
	for _, pid := range procwatch.Children(p.cmd.Process.Pid) {
		descriptors, _ := filepath.Glob("/proc/" + strconv.Itoa(pid) + "/fd/*") // the pattern is sound
		for _, fd := range descriptors {
			var stat unix.Stat_t
			if target, _ := os.Readlink(fd); strings.HasPrefix(target, "/memfd:") && unix.Stat(fd, &stat) == nil && !seen[stat.Ino] {
				seen[stat.Ino], bytes = true, bytes+stat.Blocks*512
			}
		}
	}
	return bytes
}

// ownMemory splits shared pages among their users, unless the process keeps that from being read.
func ownMemory(dir string, withShared bool) (bytes int64) {
	text, err := os.ReadFile(dir + "/smaps_rollup")
	if err != nil {
		text, _ = os.ReadFile(dir + "/status")
	}
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); key == "Pss_Anon" || key == "RssAnon" || withShared && (key == "Pss_Shmem" || key == "RssShmem") {
			bytes += number(strings.TrimSuffix(value, "kB\n")) << 10
		}
	}
	return bytes
}

func number(text string) int64 {
	n, _ := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	return n
}
