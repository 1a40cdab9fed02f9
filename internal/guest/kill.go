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
	f.reapMu.RLock()
	err := f.newProcessTree(root).kill(ctx)
	f.reapMu.RUnlock()
	f.reapExited() // a zombie still counts against the process limit
	return err
}

// A processTree holds the processes of one command that have been found so far, which are its members.
type processTree struct {
	root process
	// members maps each member's pid to whether the member was alive at the last scan.
	members map[int]bool
	// readTag is tagOf, except in tests.
	readTag func(pid int) uint64
	// ownsOrphan, if set, reports whether an orphan whose tag is not root's belongs to the command all the same.
	ownsOrphan func(orphan procstat.Stat, tag uint64) bool
}

func (f *forker) newProcessTree(root process) *processTree {
	t := &processTree{root: root, members: map[int]bool{}, readTag: tagOf}
	if f.tagIsLocked {
		return t
	}
	// A process can change its tag on this kernel. An orphan that has done so, and that no other command accounts
	// for, is taken to be this command's if it started after the command did.
	started := readStat(root.pid).Started
	t.ownsOrphan = func(orphan procstat.Stat, tag uint64) bool {
		return !f.accountsFor(orphan, tag) && started > 0 && orphan.Started >= started
	}
	return t
}

// accountsFor reports whether a process has the tag of some command, or is in the session of a running command.
func (f *forker) accountsFor(stat procstat.Stat, tag uint64) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	wasIssued := f.lastTag <= tag && tag < f.tagCeiling
	return wasIssued || f.waiting[stat.Session] != nil
}

// kill stops the whole tree before it kills any member, so that no member sees another die and acts on that.
func (t *processTree) kill(ctx context.Context) error {
	_ = unix.Kill(-t.root.pid, unix.SIGSTOP) // the group may have just exited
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
		grew := t.scan(unix.SIGKILL)
		if !grew && !anyAlive {
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Millisecond):
		}
	}
}

// scan looks through /proc once. It sends sig to each new member, and reports whether it found any.
func (t *processTree) scan(sig unix.Signal) (grew bool) {
	listed := map[int]bool{}
	for _, pid := range newestPIDsFirst() {
		listed[pid] = true
		wasAlive, isKnown := t.members[pid]
		if isKnown && !wasAlive {
			continue
		}
		stat := readStat(pid)
		switch {
		case isKnown:
			t.members[pid] = stat.IsAlive
		case t.includes(pid, stat):
			signalWithGroup(pid, sig)
			t.members[pid] = stat.IsAlive
			grew = true
		}
	}
	maps.DeleteFunc(t.members, func(pid int, _ bool) bool { return !listed[pid] })
	return grew
}

// includes reports whether a process belongs to the command: by its parent, by its session, or by its tag.
func (t *processTree) includes(pid int, stat procstat.Stat) bool {
	if stat.IsKernelThread {
		return false
	}
	if _, parentIsMember := t.members[stat.Parent]; parentIsMember || stat.Session == t.root.pid {
		return true
	}
	tag := t.readTag(pid)
	if tag == t.root.tag {
		return true
	}
	return t.ownsOrphan != nil && stat.Parent == os.Getpid() && t.ownsOrphan(stat, tag)
}

// signalWithGroup signals a process and its process group. A signal to a group is atomic, so it catches a child that
// is just being forked. No group spans two commands, since each command has its own session.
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
