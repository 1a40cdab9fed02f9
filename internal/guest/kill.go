//go:build linux

package guest

import (
	"context"
	"maps"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/procstat"
)

// killTree kills a command and all that it started, and returns once they are gone.
func (f *forker) killTree(ctx context.Context, root process) error {
	// Nothing is reaped meanwhile. A process that forks and exits faster than a scan then
	// leaves a zombie each time, so a scan that finds nothing new has missed nothing.
	f.reaping.RLock()
	err := f.newProcessTree(root).kill(ctx)
	f.reaping.RUnlock()
	f.reapExited() // a zombie still counts against the process limit
	return err
}

// A processTree is the processes of one command that have been found so far.
type processTree struct {
	root process
	// members maps each one's pid to whether it was alive at the last scan.
	members map[int]bool
	// isStray, if set, reports whether an orphan with another tag is the command's all the same.
	isStray func(orphan procstat.Stat, tag uint64) bool
}

func (f *forker) newProcessTree(root process) *processTree {
	t := &processTree{root: root, members: map[int]bool{}}
	if f.tagIsLocked {
		return t
	}
	// A process can change its tag here. One that has, and that no other command accounts
	// for, is taken to be this command's if it started after the command did.
	started := procstat.Read("/proc/" + strconv.Itoa(root.pid)).Started
	t.isStray = func(orphan procstat.Stat, tag uint64) bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		wasIssued := f.lastTag <= tag && tag < f.tagCeiling
		return !wasIssued && f.waiting[orphan.Session] == nil && started > 0 && orphan.Started >= started
	}
	return t
}

// kill stops the whole tree before it kills any of it, so that none sees another die and acts on that.
func (t *processTree) kill(ctx context.Context) error {
	_ = unix.Kill(-t.root.pid, unix.SIGSTOP) // it may have just exited
	for t.scan(unix.SIGSTOP) {
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	for {
		anyAlive := false
		for pid, isAlive := range t.members {
			if isAlive {
				anyAlive = true
				signalWithGroup(pid, unix.SIGKILL)
			}
		}
		if grew := t.scan(unix.SIGKILL); !grew && !anyAlive {
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Millisecond):
		}
	}
}

// scan sends sig to each member that it has not seen before, and reports whether there was any.
func (t *processTree) scan(sig unix.Signal) (grew bool) {
	listed := map[int]bool{}
	for _, pid := range newestPIDsFirst() {
		listed[pid] = true
		wasAlive, isKnown := t.members[pid]
		if isKnown && !wasAlive {
			continue
		}
		stat := procstat.Read("/proc/" + strconv.Itoa(pid))
		switch {
		case isKnown:
			t.members[pid] = stat.IsAlive
		case t.includes(pid, stat):
			signalWithGroup(pid, sig)
			t.members[pid], grew = stat.IsAlive, true
		}
	}
	maps.DeleteFunc(t.members, func(pid int, _ bool) bool { return !listed[pid] })
	return grew
}

func (t *processTree) includes(pid int, stat procstat.Stat) bool {
	if stat.IsKernelThread {
		return false
	}
	if _, parentIsMember := t.members[stat.Parent]; parentIsMember || stat.Session == t.root.pid {
		return true
	}
	tag := tagOf(pid)
	if tag == t.root.tag {
		return true
	}
	return t.isStray != nil && stat.Parent == os.Getpid() && t.isStray(stat, tag)
}

// signalWithGroup signals the group too. That is atomic, so it catches a child that is just
// being forked. No group spans two commands, since each has its own session.
func signalWithGroup(pid int, sig unix.Signal) {
	if group, err := unix.Getpgid(pid); err == nil && group > 1 {
		_ = unix.Kill(-group, sig) // either may have just exited
	}
	_ = unix.Kill(pid, sig)
}

// newestPIDsFirst lists every process but the agent, zombies too.
func newestPIDsFirst() (pids []int) {
	entries, _ := os.ReadDir("/proc") // what was read is still of use
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && pid != os.Getpid() {
			pids = append(pids, pid)
		}
	}
	slices.Sort(pids)
	slices.Reverse(pids)
	return pids
}

// Shed is the out-of-memory killer of a kernel that has none.
func (g *guest) Shed() error { return g.shed() }
