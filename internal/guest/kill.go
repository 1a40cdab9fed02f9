//go:build linux

package guest

import (
	"context"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// Each command gets a tag as its soft RLIMIT_RSS, which kernels ignore and every
// descendant inherits. So a daemon that has left both its parent and its session
// is still found, on every engine, without a cgroup in the guest.
const firstTag = 1 << 50

// killTree stops the whole tree before it kills any of it, so that nothing can
// fork or be orphaned out of sight.
func (f *forker) killTree(ctx context.Context, root process) error {
	// A signal to a group is atomic, so it catches what forks and exits faster
	// than a scan. No group spans two commands, since each has its own session.
	stopped, groups := map[int]bool{}, map[int]bool{root.pid: true}
	_ = unix.Kill(-root.pid, unix.SIGSTOP) // any of these may have just exited
	for grew := true; grew; {
		grew = false
		for pid := range findTree(root, stopped) {
			if stopped[pid] {
				continue
			}
			if group, err := unix.Getpgid(pid); err == nil && group > 1 {
				groups[group] = true
				_ = unix.Kill(-group, unix.SIGSTOP)
			}
			_ = unix.Kill(pid, unix.SIGSTOP)
			stopped[pid], grew = true, true
		}
	}
	for group := range groups {
		_ = unix.Kill(-group, unix.SIGKILL)
	}
	for alive := stopped; len(alive) > 0; alive = findTree(root, alive) {
		for pid := range alive {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Millisecond):
		}
	}
	f.reapExited() // a zombie still counts against the process limit
	return nil
}

// findTree returns the living processes that belong to root, or descend from known ones.
func findTree(root process, known map[int]bool) map[int]bool {
	tree, children := map[int]bool{}, map[int][]int{}
	var add func(pid int)
	add = func(pid int) {
		if !tree[pid] {
			tree[pid] = true
			for _, child := range children[pid] {
				add(child)
			}
		}
	}
	living := livingProcesses()
	for _, p := range living {
		children[p.Parent] = append(children[p.Parent], p.pid)
	}
	for _, p := range living {
		if !tree[p.pid] && (known[p.pid] || p.Session == root.pid || tagOf(p.pid) == root.tag) {
			add(p.pid)
		}
	}
	return tree
}

// Shed is the out-of-memory killer of a kernel that has none.
func (g *guest) Shed() error {
	var largest livingProcess
	for _, p := range livingProcesses() {
		if p.ResidentPages > largest.ResidentPages {
			largest = p
		}
	}
	if largest.pid == 0 {
		return provider.ErrNoProcess
	}
	return unix.Kill(largest.pid, unix.SIGKILL)
}

func tagOf(pid int) uint64 {
	var limit unix.Rlimit
	if unix.Prlimit(pid, unix.RLIMIT_RSS, nil, &limit) == nil {
		return limit.Cur
	}
	// That is refused for another user's process.
	limits, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/limits")
	_, rest, _ := strings.Cut(string(limits), "Max resident set")
	soft, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
	tag, _ := strconv.ParseUint(soft, 10, 64)
	return tag
}
