//go:build linux

package guest

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// Limit applies new limits as far as the agent can. Where it holds the memory limit itself, it refuses one that is
// below what the workload holds.
func (a *agent) Limit(limits provider.Limits) error {
	if f := a.forker; f.cgroup != nil {
		used := f.readCounters("memory.stat")
		if excess := int64(used["anon"]+used["shmem"]) - limits.Memory; limits.Memory > 0 && excess > 0 {
			return fmt.Errorf("%w: the workload holds %d MiB more than the new limit", provider.ErrLimit, excess>>20+1)
		}
		if err := LimitCgroup(f.cgroup, limits); err != nil {
			return err
		}
	}
	if a.opts.Gauge != nil && a.opts.KillAbove > 0 && limits.Memory > 0 {
		if excess := a.opts.Gauge.Unreclaimable() - limits.Memory; excess > 0 {
			return fmt.Errorf("%w: the workload holds %d MiB more than the new limit", provider.ErrLimit, excess>>20+1)
		}
		a.forker.memoryWatch.SetThreshold(limits.Memory)
	}
	if err := a.forker.confineToCPUs(int(math.Ceil(limits.CPUs))); err != nil {
		return err
	}
	return a.showLimits(limits)
}

// workloadCPUs returns the numbers of the processors that new commands run on, in ascending order.
func (f *forker) workloadCPUs() (cpus []int, _ error) {
	var set unix.CPUSet
	if err := f.onThread(func() error { return unix.SchedGetaffinity(0, &set) }); err != nil {
		return nil, err
	}
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

// confineToCPUs restricts the workload to n processors, so that programs size their thread pools for the limit.
// Zero changes nothing.
func (f *forker) confineToCPUs(n int) error {
	if n == 0 {
		return nil
	}
	return f.onThread(func() error {
		var old unix.CPUSet
		if err := unix.SchedGetaffinity(0, &old); err != nil {
			return err
		}
		if old.Count() == min(n, f.allCPUs.Count()) {
			return nil
		}
		chosen := chooseCPUs(f.allCPUs, n)
		for _, p := range livingProcesses() {
			moveThreads(p.pid, old, chosen)
		}
		return unix.SchedSetaffinity(0, &chosen)
	})
}

// chooseCPUs returns at most n of the available processors. The choice is random, to spread sandboxes out.
func chooseCPUs(available unix.CPUSet, n int) unix.CPUSet {
	var chosen unix.CPUSet
	for _, cpu := range rand.Perm(len(chosen) * 64) {
		if available.IsSet(cpu) && chosen.Count() < n {
			chosen.Set(cpu)
		}
	}
	return chosen
}

// moveThreads changes the affinity of a process's threads, except for threads that have set their own. It ignores
// errors, since any thread may have exited.
func moveThreads(pid int, from, to unix.CPUSet) {
	threads, _ := os.ReadDir("/proc/" + strconv.Itoa(pid) + "/task")
	for _, thread := range threads {
		tid, err := strconv.Atoi(thread.Name())
		if err != nil {
			continue
		}
		var current unix.CPUSet
		if unix.SchedGetaffinity(tid, &current) == nil && current == from {
			_ = unix.SchedSetaffinity(tid, &to)
		}
	}
}
