//go:build linux

package guest

import (
	"time"

	"golang.org/x/sys/unix"
)

// Without swap, a workload at its memory limit has only the pages of its own programs to give up. Over a slow disk
// the kernel evicts and rereads those pages for minutes before it kills anything. That is thrashing.
const (
	thrashSamples  = 6
	thrashInterval = 500 * time.Millisecond
	// maxThrashingCache is the most page cache that a workload can have and still count as thrashing.
	maxThrashingCache = 4 << 20
)

// killWhenThrashing runs for ever. Each time that the workload meets its memory limit, it checks for thrashing, and
// if need be kills the largest process.
func (a *agent) killWhenThrashing() {
	events, err := openControl(a.forker.cgroup, "memory.events", unix.O_RDONLY)
	if err != nil {
		return
	}
	buf := make([]byte, 512)
	for {
		_, _ = events.ReadAt(buf, 0) // a read arms the poll
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(events.Fd()), Events: unix.POLLPRI}}, -1)
		if a.forker.isThrashing() {
			a.forker.thrashKills.Add(1) // the count must rise before the exit can be seen
			_ = a.KillLargest()         // the kernel may have been first
		}
	}
}

// isThrashing reports whether the workload has little cache and keeps rereading pages, in thrashSamples in a row.
func (f *forker) isThrashing() bool {
	const rereads = "workingset_refault_file"
	last := f.readCounters("memory.stat")
	for range thrashSamples {
		time.Sleep(thrashInterval)
		now := f.readCounters("memory.stat")
		if now["file"]-now["shmem"] > maxThrashingCache || now[rereads] == last[rereads] {
			return false
		}
		last = now
	}
	return true
}
