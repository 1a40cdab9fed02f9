package stub

// LimitsDir holds the files that show a guest its limits. The agent writes them, and CoverLimits mounts them where
// programs look. The directory is on a tmpfs, so it is in no snapshot of files.
const LimitsDir = "/dev/.sandbox-limits"

const (
	// CgroupDir is where a guest finds its cgroup.
	CgroupDir = "/sys/fs/cgroup"
	// SharedMemoryDir is the tmpfs that holds a guest's POSIX shared memory.
	SharedMemoryDir = "/dev/shm"
)

// These are the names in LimitsDir.
const (
	// MemInfo, CPUInfo, OnlineCPUs and Controllers each take the place of one of the kernel's files.
	MemInfo     = "meminfo"
	CPUInfo     = "cpuinfo"
	OnlineCPUs  = "online"
	Controllers = "cgroups"
	// CgroupFiles is a directory with a cgroup's files, under their names in both version 1 and version 2.
	CgroupFiles = "cgroup"
)

// KernelFiles maps each file of LimitsDir to the kernel's file that it covers.
var KernelFiles = map[string]string{
	MemInfo:     "/proc/meminfo",
	CPUInfo:     "/proc/cpuinfo",
	OnlineCPUs:  "/sys/devices/system/cpu/online",
	Controllers: "/proc/cgroups",
}

// V1Controllers are the controllers of cgroup v1 whose files are in CgroupFiles.
var V1Controllers = []string{"memory", "cpu", "cpuacct", "cpuset", "pids"}

// Unified is the name in CgroupDir of a hierarchy of version 2 that has no memory controller.
const Unified = "unified"

// SharedMemorySize returns the size of SharedMemoryDir under a memory limit, where zero is no limit. It leaves room for
// the process that fills the directory: no kill would free those files, so the writer must get ENOSPC first.
func SharedMemorySize(memory int64) int64 {
	const unlimited = 1 << 40
	if memory == 0 {
		return unlimited
	}
	return memory / 8 * 7
}
