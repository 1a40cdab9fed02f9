//go:build linux

package guest

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

const (
	// shortageWindow is how soon after one KillLargest the next must come to mean that the first was not enough.
	shortageWindow = 2 * time.Second
	// slowScan is how long a scan of the processes may take before the workload is stopped to let the scan finish.
	slowScan = 20 * time.Millisecond
	// victimExitTimeout bounds the wait for a killed process, which gVisor lets finish its system call.
	victimExitTimeout = 3 * time.Second
)

// lastShed records what the last KillLargest saw. Its mutex guards its fields, and is held for all of a KillLargest.
var lastShed struct {
	sync.Mutex
	at time.Time
	// pages maps each pid to the process's resident size.
	pages map[int]int
}

// KillLargest is the out-of-memory killer for a kernel that has none. It kills the process that holds the most memory,
// or several if they grow faster than they could be killed one by one. It returns when they have exited, so that the
// host's next measurement shows the effect.
func (a *agent) KillLargest() error {
	lastShed.Lock()
	defer lastShed.Unlock()
	if time.Since(lastShed.at) > shortageWindow {
		lastShed.pages = nil
	}

	living, resume := a.scanInTime()
	defer resume()
	victims := chooseVictims(living, lastShed.pages)
	for _, pid := range victims {
		_ = unix.Kill(pid, unix.SIGKILL) // the process may have exited
	}
	awaitExits(victims)

	lastShed.at = time.Now()
	lastShed.pages = map[int]int{}
	for _, p := range living {
		lastShed.pages[p.pid] = p.ResidentPages
	}
	if len(victims) == 0 {
		return provider.ErrNoProcess
	}
	return nil
}

// scanInTime lists the workload's processes. Many busy processes can starve the agent until they have filled the
// host's limit, which would end the sandbox. So if the scan is slow, they are stopped until the caller calls resume.
func (a *agent) scanInTime() (living []livingProcess, resume func()) {
	// A workload that has a cgroup cannot outgrow its limit meanwhile. And resume must not end a freeze.
	if a.opts.Cgroup != nil || !a.freezeMu.TryLock() {
		return livingProcesses(), func() {}
	}
	if a.frozen != nil {
		return livingProcesses(), a.freezeMu.Unlock
	}
	stopped := make(chan struct{})
	timer := time.AfterFunc(slowScan, func() {
		defer close(stopped)
		_ = unix.Kill(-1, unix.SIGSTOP) // there may be no process
	})
	living = livingProcesses()
	if timer.Stop() {
		return living, a.freezeMu.Unlock
	}
	<-stopped
	return living, func() {
		defer a.freezeMu.Unlock()
		_ = unix.Kill(-1, unix.SIGCONT) // there may be no process
	}
}

// chooseVictims returns the pid of the largest process. If before is not nil, it holds the sizes at an earlier kill
// that was not enough. Then processes that have grown since, and are at least half as large, are chosen too, until
// the victims hold twice all the growth.
func chooseVictims(living []livingProcess, before map[int]int) (victims []int) {
	slices.SortFunc(living, func(a, b livingProcess) int { return cmp.Compare(b.ResidentPages, a.ResidentPages) })
	if len(living) == 0 || living[0].ResidentPages == 0 {
		return nil
	}
	largest := living[0]
	victims = []int{largest.pid}
	if before == nil {
		return victims
	}
	pagesToFree := -largest.ResidentPages
	for _, p := range living {
		pagesToFree += 2 * max(0, p.ResidentPages-before[p.pid])
	}
	for _, p := range living[1:] {
		if pagesToFree <= 0 || 2*p.ResidentPages < largest.ResidentPages {
			break
		}
		if p.ResidentPages > before[p.pid] {
			victims = append(victims, p.pid)
			pagesToFree -= p.ResidentPages
		}
	}
	return victims
}

// awaitExits waits at most victimExitTimeout for all of pids to exit.
func awaitExits(pids []int) {
	deadline := time.Now().Add(victimExitTimeout)
	for _, pid := range pids {
		for readStat(pid).IsAlive && time.Now().Before(deadline) {
			time.Sleep(time.Millisecond)
		}
	}
}

// oomKills counts the kills for lack of memory that the agent can know of. Where it knows of none, the host counts.
func (f *forker) oomKills() int {
	switch {
	case f.gauge != nil:
		return f.gauge.OOMKills() + f.memoryWatch.Kills()
	case f.cgroup == nil:
		return 0
	}
	return f.readCounters("memory.events")["oom_kill"] + int(f.thrashKills.Load())
}
