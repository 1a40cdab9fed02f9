//go:build linux

package guest

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/shed"
)

// workloadCapabilities are all that root in the workload can have: enough to
// own the guest's files and processes, and nothing over mounts, devices,
// networks or the agent.
var workloadCapabilities = []int{
	unix.CAP_AUDIT_WRITE, unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_FSETID, unix.CAP_KILL,
	unix.CAP_NET_BIND_SERVICE, unix.CAP_SETFCAP, unix.CAP_SETGID, unix.CAP_SETPCAP, unix.CAP_SETUID,
	unix.CAP_SYS_CHROOT,
}

// A forker starts all children from one thread, from which they inherit their
// restrictions, and reaps every process that ends.
type forker struct {
	jobs        chan func()
	oomScore    *os.File // nil where the kernel has none
	ownScore    string
	gauge       Gauge // may be nil
	watch       *shed.Watch
	forked      chan struct{}
	cgroup      *os.File // may be nil
	thrashKills atomic.Int32
	allCPUs     unix.CPUSet

	// tagIsLocked says that lockTag has succeeded.
	tagIsLocked bool
	tagCeiling  uint64

	// reaping is held to reap, and shared by the kills, which need zombies to stay. It comes before mu.
	reaping sync.RWMutex

	mu      sync.Mutex // held across a fork, so that no child is reaped unknown
	waiting map[int]chan<- unix.WaitStatus
	// onRestore holds the signals that some of those have asked for.
	onRestore map[int]unix.Signal
	lastTag   uint64
}

// A process is a child of the agent.
type process struct {
	pid    int
	tag    uint64
	status <-chan unix.WaitStatus
	// oomKills is the count when it started.
	oomKills int
}

func newForker(opts Options) (*forker, error) {
	f := &forker{
		jobs:       make(chan func()),
		forked:     make(chan struct{}, 1),
		waiting:    map[int]chan<- unix.WaitStatus{},
		onRestore:  map[int]unix.Signal{},
		lastTag:    tagCeiling(),
		tagCeiling: tagCeiling(),
		cgroup:     opts.Cgroup,
		ownScore:   "0",
		gauge:      opts.Gauge,
		watch:      shed.Above(opts.ShedAbove),
	}
	if least, err := os.ReadFile("/proc/self/oom_score_adj"); err == nil && opts.Gauge != nil {
		f.ownScore = string(least) // a kubelet sets one that cannot be lowered
	}
	f.oomScore, _ = os.OpenFile("/proc/self/oom_score_adj", os.O_WRONLY, 0)
	go func() {
		runtime.LockOSThread()
		for job := range f.jobs {
			job()
		}
	}()
	go f.reap()
	return f, f.onThread(func() error {
		if opts.NoNewPrivileges {
			if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
				return err
			}
		}
		f.tagIsLocked = lockTag() == nil
		return errors.Join(unix.SchedGetaffinity(0, &f.allCPUs), dropCapabilities(), narrowOwnSets())
	})
}

func (f *forker) onThread(job func() error) error {
	result := make(chan error)
	f.jobs <- func() { result <- job() }
	return <-result
}

func dropCapabilities() error {
	for capability := 0; ; capability++ {
		held, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, uintptr(capability), 0, 0, 0)
		if errors.Is(err, unix.EINVAL) {
			return nil // past the kernel's last
		}
		if err == nil && held == 1 && !slices.Contains(workloadCapabilities, capability) {
			err = unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0)
		}
		if err != nil {
			return fmt.Errorf("drop capability %d: %w", capability, err)
		}
	}
}

// narrowOwnSets empties the inheritable set, which an engine may have filled and root's programs would
// get despite the bounding set. Without CAP_SYS_ADMIN, this thread's forks count against the process limit.
func narrowOwnSets() error {
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	before := sets
	sets[0].Effective &^= 1 << unix.CAP_SYS_ADMIN
	if sets[0].Inheritable, sets[1].Inheritable = 0, 0; sets == before {
		return nil
	}
	return unix.Capset(&header, &sets[0])
}

// fork starts a program. Settings that a child can only inherit are put on the
// agent for the moment of the fork.
func (f *forker) fork(program string, args []string, attr *syscall.ProcAttr, maxProcesses int) (p process, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lastTag--
	defer setSoftLimit(unix.RLIMIT_RSS, f.lastTag)() // not on the forking thread, where lockTag prevents it
	err = f.onThread(func() error {
		if maxProcesses > 0 {
			defer setSoftLimit(unix.RLIMIT_NPROC, uint64(maxProcesses+ownThreads(attr)))()
		}
		f.setOOMScore("1000")
		defer f.setOOMScore(f.ownScore)

		if f.cgroup != nil {
			attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, int(f.cgroup.Fd())
		}
		oomKills := f.oomKills()
		pid, err := syscall.ForkExec(program, args, attr)
		if err != nil {
			return err
		}
		status := make(chan unix.WaitStatus, 1)
		f.waiting[pid] = status
		p = process{pid: pid, tag: f.lastTag, status: status, oomKills: oomKills}
		return nil
	})
	select {
	case f.forked <- struct{}{}:
	default:
	}
	return p, err
}

// ownThreads is about how much of the user's process count the agent takes.
func ownThreads(attr *syscall.ProcAttr) int {
	if attr.Sys.Credential.Uid != 0 {
		return 0
	}
	n, _ := runtime.ThreadCreateProfile(nil)
	return n
}

// setSoftLimit is best effort: the host's own limits stand behind these.
func setSoftLimit(resource int, value uint64) (restore func()) {
	var old unix.Rlimit
	if unix.Getrlimit(resource, &old) != nil {
		return func() {}
	}
	_ = unix.Setrlimit(resource, &unix.Rlimit{Cur: min(value, old.Max), Max: old.Max})
	return func() { _ = unix.Setrlimit(resource, &old) }
}

// setOOMScore makes the kernel prefer any of the workload to the agent.
func (f *forker) setOOMScore(score string) {
	if f.oomScore != nil {
		_, _ = f.oomScore.WriteAt([]byte(score), 0) // if refused, size still favours the agent
	}
}

func (f *forker) reap() {
	for {
		var info unix.Siginfo
		if err := unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOWAIT, nil); errors.Is(err, unix.ECHILD) {
			<-f.forked
			continue
		}
		f.reapExited()
	}
}

func (f *forker) reapExited() {
	f.reaping.Lock()
	defer f.reaping.Unlock()
	f.mu.Lock()
	defer f.mu.Unlock()
	for {
		var status unix.WaitStatus
		pid, _ := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if pid <= 0 {
			return
		}
		if waiter, ok := f.waiting[pid]; ok && !status.Stopped() {
			waiter <- status
			delete(f.waiting, pid)
			delete(f.onRestore, pid)
		}
	}
}

// signal cannot hit a stranger, since a pid is not reused until it is reaped.
func (f *forker) signal(p process, sig unix.Signal) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.waiting[p.pid] == nil {
		return unix.ESRCH
	}
	return unix.Kill(p.pid, sig)
}

func (f *forker) signalOnRestore(p process, sig unix.Signal) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if sig != 0 && f.waiting[p.pid] != nil {
		f.onRestore[p.pid] = sig
	}
}

// announceRestore comes before the thaw, so the signal is the first thing that a process sees.
func (f *forker) announceRestore() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for pid, sig := range f.onRestore {
		_ = unix.Kill(pid, sig) // it has not been reaped, so it is there
	}
}
