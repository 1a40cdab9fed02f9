package stub

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// The functions in this file act in the calling thread's mount and cgroup namespaces, which must be a guest's. They
// need CAP_SYS_ADMIN there.

const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// CoverLimits mounts the files of [LimitsDir] over the kernel's. It must run before any command has.
func CoverLimits() error {
	if err := coverKernelFiles(); err != nil {
		return err
	}
	return coverCgroup()
}

// CoverDelegatedLimits is CoverLimits for a guest in which hierarchies of cgroup v1 are mounted for a container engine.
// It covers only single files there, since the rest must stay writable.
func CoverDelegatedLimits() error {
	names := []string{
		"memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us",
		"pids/pids.max",
	}
	for _, name := range names {
		if err := cover(path.Join(CgroupFiles, name), path.Join(CgroupDir, name)); err != nil {
			return err
		}
	}
	return coverKernelFiles()
}

// coverKernelFiles covers [KernelFiles], except for [Controllers].
func coverKernelFiles() error {
	for name, target := range KernelFiles {
		if name == Controllers {
			continue // only coverCgroup knows whether the kernel's is right
		}
		if err := cover(name, target); err != nil {
			return err
		}
	}
	return nil
}

// coverCgroup shows [CgroupFiles] at [CgroupDir]. Java, Go and .NET read that directory only if the mount table has a
// cgroup filesystem there, of the version that /proc/self/cgroup names. So a real one is mounted underneath.
func coverCgroup() error {
	membership, err := os.ReadFile("/proc/1/cgroup")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if hierarchies := v1Hierarchies(string(membership)); hierarchies != nil {
		return coverHierarchies("cgroup", hierarchies)
	}

	// Java before 25 finds the controllers of version 2 in this file, from which Linux 6.12 dropped some.
	if err := cover(Controllers, KernelFiles[Controllers]); err != nil {
		return err
	}
	// A microVM has mounted its workload's cgroup already.
	if !hasMemoryController() && mountCgroup("cgroup2", CgroupDir, "") == nil && !hasMemoryController() {
		if err := unix.Unmount(CgroupDir, 0); err != nil {
			return err
		}
	}
	if !hasMemoryController() {
		return coverHierarchies("cgroup2", map[string]string{Unified: ""})
	}
	// Java 25 and .NET tell the versions apart by the directory's own filesystem, so that stays in sight.
	for _, name := range []string{"memory.max", "memory.current", "memory.stat", "cpu.max", "pids.max"} {
		if err := cover(path.Join(CgroupFiles, name), path.Join(CgroupDir, name)); err != nil {
			return err
		}
	}
	return nil
}

// coverHierarchies mounts cgroups of one kind in [CgroupDir], and then covers it all. hierarchies has the mount options
// for each name there.
func coverHierarchies(kind string, hierarchies map[string]string) error {
	err := unix.Mount("tmpfs", CgroupDir, "tmpfs", restricted, "mode=755,size=4k")
	if errors.Is(err, unix.ENOENT) {
		return nil // the kernel has no cgroups
	}
	if err != nil {
		return fmt.Errorf("show the limits at %s: %w", CgroupDir, err)
	}
	for name, options := range hierarchies {
		dir := path.Join(CgroupDir, name)
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
		// A host that is itself a container may refuse. Programs that go by the files alone still find the limits.
		_ = mountCgroup(kind, dir, options)
	}
	return cover(CgroupFiles, CgroupDir)
}

// v1Hierarchies takes the text of /proc/PID/cgroup, and returns the mount options of each hierarchy that has one of
// [V1Controllers], by the first such controller. It returns nil if memory is under version 2.
func v1Hierarchies(membership string) map[string]string {
	hierarchies := map[string]string{}
	hasMemory := false
	for line := range strings.Lines(membership) {
		_, rest, _ := strings.Cut(line, ":")
		options, _, _ := strings.Cut(rest, ":")
		controllers := strings.Split(options, ",")
		hasMemory = hasMemory || slices.Contains(controllers, "memory")
		if i := slices.IndexFunc(V1Controllers, func(c string) bool { return slices.Contains(controllers, c) }); i >= 0 {
			hierarchies[V1Controllers[i]] = options
		}
	}
	if !hasMemory {
		return nil
	}
	return hierarchies
}

// mountCgroup mounts the guest's own cgroup, read-only.
func mountCgroup(kind, target, options string) error {
	return unix.Mount(kind, target, kind, restricted|unix.MS_RDONLY, options)
}

// hasMemoryController reports whether [CgroupDir] is a cgroup of version 2 that can limit memory.
func hasMemoryController() bool {
	_, err := os.Stat(CgroupDir + "/memory.max")
	return err == nil
}

// cover binds a name in [LimitsDir] over target, read-only. It does nothing if the kernel has no such target.
func cover(name, target string) error {
	if _, err := os.Stat(target); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := unix.Mount(path.Join(LimitsDir, name), target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("show the limits at %s: %w", target, err)
	}
	if err := unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|restricted, ""); err != nil {
		return fmt.Errorf("make %s read-only: %w", target, err)
	}
	return nil
}

// ResizeSharedMemory gives the tmpfs at dir, which is a path to [SharedMemoryDir], the size that goes with a memory
// limit. If it holds more than that, it keeps its size.
func ResizeSharedMemory(dir string, memory int64) error {
	err := unix.Mount("", dir, "", unix.MS_REMOUNT|restricted, sizeOption(memory))
	if err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("resize %s: %w", SharedMemoryDir, err)
	}
	return nil
}

// ReplaceSharedMemory is ResizeSharedMemory for a kernel that cannot resize a tmpfs. The directory's files are lost.
func ReplaceSharedMemory(memory int64) error {
	if err := unix.Unmount(SharedMemoryDir, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("replace %s: %w", SharedMemoryDir, err)
	}
	if err := unix.Mount("shm", SharedMemoryDir, "tmpfs", restricted, "mode=1777,"+sizeOption(memory)); err != nil {
		return fmt.Errorf("replace %s: %w", SharedMemoryDir, err)
	}
	return nil
}

func sizeOption(memory int64) string { return fmt.Sprint("size=", SharedMemorySize(memory)) }
