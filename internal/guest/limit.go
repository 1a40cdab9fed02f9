//go:build linux

package guest

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// cpuPeriod is in microseconds.
const cpuPeriod = 100_000

// Limit follows a change that the host makes, or has made.
func (g *guest) Limit(limits provider.Limits) error {
	if f := g.forker; f.cgroup != nil {
		used := f.readCounters("memory.stat")
		if excess := int64(used["anon"]+used["shmem"]) - limits.Memory; limits.Memory > 0 && excess > 0 {
			return fmt.Errorf("%w: the workload holds %d MiB more than that", provider.ErrLimit, excess>>20+1)
		}
		if err := LimitCgroup(f.cgroup, limits); err != nil {
			return err
		}
	}
	return g.forker.showCPUs(int(math.Ceil(limits.CPUs)))
}

// LimitCgroup sets the limits that are not zero.
func LimitCgroup(cgroup *os.File, limits provider.Limits) (err error) {
	set := func(controller string, isSet bool, limit ...any) {
		if err != nil || !isSet {
			return
		}
		var file *os.File
		if file, err = openControl(cgroup, controller+".max", unix.O_WRONLY); err == nil {
			_, err = fmt.Fprint(file, limit...)
			file.Close()
		}
		if err != nil {
			err = fmt.Errorf("the %s cgroup controller: %w", controller, err)
		}
	}
	set("memory", limits.Memory > 0, limits.Memory)
	set("pids", limits.Processes > 0, limits.Processes)
	set("cpu", limits.CPUs > 0, int(limits.CPUs*cpuPeriod), cpuPeriod)
	return err
}

func openControl(cgroup *os.File, name string, flag int) (*os.File, error) {
	fd, err := unix.Openat(int(cgroup.Fd()), name, flag|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

// showCPUs confines the workload to n processors, so that programs size their
// thread pools for the limit. The choice is random, to spread sandboxes out.
func (f *forker) showCPUs(n int) error {
	if n == 0 {
		return nil
	}
	return f.onThread(func() error {
		var old, chosen unix.CPUSet
		if err := unix.SchedGetaffinity(0, &old); err != nil || old.Count() == min(n, f.allCPUs.Count()) {
			return err
		}
		for _, cpu := range rand.Perm(len(chosen) * 64) {
			if f.allCPUs.IsSet(cpu) && chosen.Count() < n {
				chosen.Set(cpu)
			}
		}
		for _, p := range livingProcesses() {
			moveThreads(p.pid, old, chosen)
		}
		return unix.SchedSetaffinity(0, &chosen)
	})
}

// moveThreads spares those that have chosen processors of their own.
func moveThreads(pid int, from, to unix.CPUSet) {
	threads, _ := os.ReadDir("/proc/" + strconv.Itoa(pid) + "/task") // it may have exited
	for _, thread := range threads {
		var current unix.CPUSet
		if tid, err := strconv.Atoi(thread.Name()); errors.Join(err, unix.SchedGetaffinity(tid, &current)) == nil && current == from {
			_ = unix.SchedSetaffinity(tid, &to) // as above
		}
	}
}

// DiskUsage is that of the filesystem which holds the changes.
func (*guest) DiskUsage() (int64, error) {
	var stat unix.Statfs_t
	err := unix.Statfs("/", &stat)
	return int64(stat.Blocks-stat.Bfree) * stat.Bsize, err
}
