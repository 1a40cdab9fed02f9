package limitview

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/provider"
)

const (
	// cpuPeriod is the period of a processor quota, in microseconds.
	cpuPeriod = 100_000
	// v1NoMemoryLimit is what cgroup v1 shows in place of "max".
	v1NoMemoryLimit = "9223372036854771712"
)

// controllers is /proc/cgroups under version 2, where each controller is in hierarchy 0.
const controllers = "#subsys_name\thierarchy\tnum_cgroups\tenabled\n" +
	"cpuset\t0\t1\t1\ncpu\t0\t1\t1\ncpuacct\t0\t1\t1\nblkio\t0\t1\t1\nmemory\t0\t1\t1\npids\t0\t1\t1\n"

// state is all that the files are made from.
type state struct {
	limits provider.Limits
	cpus   []int
	usage  Usage
	// kernelMemInfo and kernelCPUInfo are the kernel's own files, as they were at the start.
	kernelMemInfo, kernelCPUInfo string
}

// render returns the text of each file, by its path in the view.
func (s state) render() map[string]string {
	files := map[string]string{
		stub.MemInfo:     s.memInfo(),
		stub.CPUInfo:     s.cpuInfo(),
		stub.OnlineCPUs:  cpuList(s.cpus) + "\n",
		stub.Controllers: controllers,
	}
	for name, value := range s.cgroupFiles() {
		files[path.Join(stub.CgroupFiles, name)] = value + "\n"
	}
	return files
}

// cgroupFiles returns the files of a cgroup that runtimes read, first for version 2 and then for version 1.
func (s state) cgroupFiles() map[string]string {
	quota := int64(s.limits.CPUs * cpuPeriod)
	used := fmt.Sprint(s.used())
	v1Memory := limitOr(s.limits.Memory, v1NoMemoryLimit)
	return map[string]string{
		"cgroup.controllers":    "cpuset cpu memory pids",
		"memory.max":            limitOr(s.limits.Memory, "max"),
		"memory.high":           "max",
		"memory.current":        used,
		"memory.swap.max":       "0",
		"cpu.max":               fmt.Sprint(limitOr(quota, "max"), " ", cpuPeriod),
		"cpuset.cpus.effective": cpuList(s.cpus),

		"memory.limit_in_bytes":      v1Memory,
		"memory.soft_limit_in_bytes": v1NoMemoryLimit,
		"memory.usage_in_bytes":      used,
		"cpu.cfs_quota_us":           limitOr(quota, "-1"),
		"cpu.cfs_period_us":          fmt.Sprint(cpuPeriod),
		"cpu.shares":                 "1024",
		"cpuset.cpus":                cpuList(s.cpus),

		"pids.max": limitOr(int64(s.limits.Processes), "max"),
		"memory.stat": fmt.Sprintf("anon %d\nshmem %d\ninactive_file 0\nrss %[1]d\ntotal_inactive_file 0\n"+
			"hierarchical_memory_limit %[3]s", s.usage.Private, s.usage.Shared, v1Memory),
	}
}

// limitOr returns a limit in decimal, or none if the limit is zero.
func limitOr(limit int64, none string) string {
	if limit == 0 {
		return none
	}
	return fmt.Sprint(limit)
}

// total returns the bytes that the workload can have: its limit, unless the machine has less.
func (s state) total() int64 {
	var machine int64
	_, _ = fmt.Sscanf(s.kernelMemInfo, "MemTotal: %d", &machine) // without that line, only the limit counts
	machine <<= 10
	if s.limits.Memory == 0 || 0 < machine && machine < s.limits.Memory {
		return machine
	}
	return s.limits.Memory
}

// used returns the bytes in use. The usage is an estimate, which may pass the total.
func (s state) used() int64 { return min(s.usage.Private+s.usage.Shared, s.total()) }

// memInfo returns /proc/meminfo. It has each of the kernel's lines, since programs fail when one is missing. The
// figures that would describe the host are zero.
func (s state) memInfo() string {
	free := s.total() - s.used()
	shared := min(s.usage.Shared, s.used())
	private := s.used() - shared
	bytes := map[string]int64{
		"MemTotal:": s.total(), "MemFree:": free, "MemAvailable:": free, "CommitLimit:": s.total(),
		"Cached:": shared, "Shmem:": shared, "Active:": private, "Active(anon):": private, "AnonPages:": private,
	}
	var text strings.Builder
	for line := range strings.Lines(s.kernelMemInfo) {
		key, _, _ := strings.Cut(line, " ")
		if key == "Hugepagesize:" || !strings.HasSuffix(line, " kB\n") {
			text.WriteString(line)
			continue
		}
		fmt.Fprintf(&text, "%-15s %8d kB\n", key, bytes[key]>>10)
	}
	return text.String()
}

// cpuInfo returns /proc/cpuinfo without the paragraphs of the processors that the workload does not run on.
func (s state) cpuInfo() string {
	var text strings.Builder
	for paragraph := range strings.SplitAfterSeq(s.kernelCPUInfo, "\n\n") {
		var cpu int
		_, err := fmt.Sscanf(paragraph, "processor : %d", &cpu)
		if err != nil || slices.Contains(s.cpus, cpu) {
			text.WriteString(paragraph)
		}
	}
	return text.String()
}

// cpuList writes ascending numbers as the kernel does, such as "0-2,5".
func cpuList(cpus []int) string {
	var ranges []string
	for len(cpus) > 0 {
		length := 1
		for length < len(cpus) && cpus[length] == cpus[0]+length {
			length++
		}
		text := strconv.Itoa(cpus[0])
		if length > 1 {
			text += "-" + strconv.Itoa(cpus[length-1])
		}
		ranges = append(ranges, text)
		cpus = cpus[length:]
	}
	return strings.Join(ranges, ",")
}
