//go:build linux

package guest

import (
	"cmp"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/procstat"
	"github.com/sandbox/sandbox/provider"
)

const (
	// shortageLasts is how long after one Shed the next is taken to mean that the first was not enough.
	shortageLasts = 2 * time.Second
	// slowScan is how long a look at the processes may take before the workload is stopped for it.
	slowScan = 20 * time.Millisecond
	// timeToDie bounds the wait for a victim, which gVisor lets finish the system call that it is in.
	timeToDie = 3 * time.Second
)

// lastShed is what the last Shed saw. An agent has one workload, so it needs only one.
var lastShed struct {
	sync.Mutex
	at time.Time
	// pages has each process's resident size.
	pages map[int]int
}

// shed kills the process that holds the most memory, or several if they grow faster than they could be killed
// one by one. It returns when they have ended, so that the host's next measure shows the effect.
func (g *guest) shed() error {
	lastShed.Lock()
	defer lastShed.Unlock()
	if time.Since(lastShed.at) > shortageLasts {
		lastShed.pages = nil
	}

	living, resume := g.scanInTime()
	defer resume()
	victims := chooseVictims(living, lastShed.pages)
	for _, pid := range victims {
		_ = unix.Kill(pid, unix.SIGKILL) // it may have exited
	}
	awaitExits(victims)

	lastShed.at, lastShed.pages = time.Now(), map[int]int{}
	for _, p := range living {
		lastShed.pages[p.pid] = p.ResidentPages
	}
	if len(victims) == 0 {
		return provider.ErrNoProcess
	}
	return nil
}

// scanInTime lists the workload's processes. Many busy ones can starve the agent for as long as they need to fill
// the host's limit, which would end the sandbox. So if the list is slow to come they are stopped, until resume.
func (g *guest) scanInTime() (living []livingProcess, resume func()) {
	// Where the workload has a cgroup it cannot grow meanwhile. A freeze must not be ended by resume.
	if g.opts.Cgroup != nil || !g.freezing.TryLock() {
		return livingProcesses(), func() {}
	}
	if g.frozen != nil {
		return livingProcesses(), g.freezing.Unlock
	}
	stopped := make(chan struct{})
	timer := time.AfterFunc(slowScan, func() {
		defer close(stopped)
		_ = unix.Kill(-1, unix.SIGSTOP) // there may be no process
	})
	living = livingProcesses()
	if timer.Stop() {
		return living, g.freezing.Unlock
	}
	<-stopped
	return living, func() {
		defer g.freezing.Unlock()
		_ = unix.Kill(-1, unix.SIGCONT) // as above
	}
}

// chooseVictims returns the largest process. before, if not nil, has the sizes at a kill that was not enough.
// Others of about that size which have grown since are then chosen too, until they hold twice all the growth.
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
	wanted := -largest.ResidentPages
	for _, p := range living {
		wanted += 2 * max(0, p.ResidentPages-before[p.pid])
	}
	for _, p := range living[1:] {
		if wanted <= 0 || 2*p.ResidentPages < largest.ResidentPages {
			break
		}
		if p.ResidentPages > before[p.pid] {
			victims = append(victims, p.pid)
			wanted -= p.ResidentPages
		}
	}
	return victims
}

func awaitExits(pids []int) {
	deadline := time.Now().Add(timeToDie)
	for _, pid := range pids {
		for procstat.Read("/proc/"+strconv.Itoa(pid)).IsAlive && time.Now().Before(deadline) {
			time.Sleep(time.Millisecond)
		}
	}
}
