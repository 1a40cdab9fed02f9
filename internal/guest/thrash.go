//go:build linux

package guest

import (
	"fmt"
	"io"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Without swap, a workload at its limit has only its programs' own pages to give
// up. Over a slow disk the kernel evicts and rereads those for minutes before it kills.
const (
	thrashSamples  = 6
	thrashInterval = 500 * time.Millisecond
	// A workload thrashes if it has less cache than leastCache, and keeps rereading pages.
	leastCache = 4 << 20
)

// readCounters reads a file of the workload's cgroup.
func (f *forker) readCounters(name string) map[string]int {
	counters := map[string]int{}
	if file, err := openControl(f.cgroup, name, unix.O_RDONLY); err == nil {
		defer file.Close()
		text, _ := io.ReadAll(file) // what is missing counts as zero
		for line := range strings.Lines(string(text)) {
			var key string
			var value int
			_, _ = fmt.Sscan(line, &key, &value) // as above
			counters[key] = value
		}
	}
	return counters
}

// oomKills counts those that the agent can know of. Otherwise the host counts.
func (f *forker) oomKills() int {
	switch {
	case f.gauge != nil:
		return f.gauge.OOMKills() + f.watch.Kills()
	case f.cgroup == nil:
		return 0
	}
	return f.readCounters("memory.events")["oom_kill"] + int(f.thrashKills.Load())
}

// endThrashing sleeps until the workload meets its limit, and then watches it.
func (g *guest) endThrashing() {
	events, err := openControl(g.forker.cgroup, "memory.events", unix.O_RDONLY)
	if err != nil {
		return
	}
	for buf := make([]byte, 512); ; {
		_, _ = events.ReadAt(buf, 0) // which arms the poll
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(events.Fd()), Events: unix.POLLPRI}}, -1)
		if g.forker.thrashes() {
			g.forker.thrashKills.Add(1) // before the exit can be seen
			_ = g.Shed()                // the kernel may have been first
		}
	}
}

func (f *forker) thrashes() bool {
	const rereads = "workingset_refault_file"
	last := f.readCounters("memory.stat")
	for range thrashSamples {
		time.Sleep(thrashInterval)
		now := f.readCounters("memory.stat")
		if now["file"]-now["shmem"] > leastCache || now[rereads] == last[rereads] {
			return false
		}
		last = now
	}
	return true
}
