//go:build linux

package guest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest/nested"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/sys/memwatch"
)

const oomScorePath = "/proc/self/oom_score_adj"

// A forker starts all commands from one thread, whose restrictions they inherit, and reaps every process that ends.
type forker struct {
	// signalResizes is from [wire.Setup].
	signalResizes atomic.Bool
	// jobs run on the forking thread.
	jobs chan func()
	// forked wakes the reaper when that has no child to wait for.
	forked chan struct{}

	cgroup  *os.File    // the workload's; may be nil
	allCPUs unix.CPUSet // the processors that the agent started with
	// commandCgroup is where commands start: cgroup, or a child of that.
	commandCgroup *os.File
	// pids is set in a guest that may run containers and has no cgroup.
	pids *nested.PidsCgroup

	oomScoreFile  *os.File // nil where the kernel has none
	agentOOMScore string
	gauge         Gauge // may be nil
	memoryWatch   *memwatch.Watch
	thrashKills   atomic.Int32

	// tagIsLocked says that lockTag has succeeded, so that no process can change its tag.
	tagIsLocked bool
	tagCeiling  uint64

	// reapMu is locked to reap, and read-locked by each kill, which needs zombies to stay. It is taken before mu.
	reapMu sync.RWMutex

	// mu guards the fields below. It is held across a fork, so that no command is reaped before it is in waiting.
	mu sync.Mutex
	// waiting maps the pid of each command that has not been reaped to the channel for its status.
	waiting map[int]chan<- unix.WaitStatus
	// onRestore maps the pid of a command to the signal that it wants after a restore from memory.
	onRestore map[int]unix.Signal
	// lastTag is the lowest tag that has been given out.
	lastTag uint64
}

// A process is the first process of a command.
type process struct {
	pid             int
	tag             uint64
	status          <-chan unix.WaitStatus
	oomKillsAtStart int
}

// newForker starts the forking thread and the reaper, which last as long as the process.
func newForker(opts Options) (*forker, error) {
	f := &forker{
		jobs:          make(chan func()),
		forked:        make(chan struct{}, 1),
		waiting:       map[int]chan<- unix.WaitStatus{},
		onRestore:     map[int]unix.Signal{},
		lastTag:       tagCeiling(),
		tagCeiling:    tagCeiling(),
		cgroup:        opts.Cgroup,
		commandCgroup: cmp.Or(opts.CommandCgroup, opts.Cgroup),
		agentOOMScore: "0",
		gauge:         opts.Gauge,
		memoryWatch:   memwatch.New(opts.KillAbove),
	}
	if score, err := os.ReadFile(oomScorePath); err == nil && opts.Gauge != nil {
		f.agentOOMScore = string(score) // a kubelet sets a score that the agent cannot go below
	}
	f.oomScoreFile, _ = os.OpenFile(oomScorePath, os.O_WRONLY, 0)
	go func() {
		runtime.LockOSThread()
		for job := range f.jobs {
			job()
		}
	}()
	go f.reap()
	if opts.Containers {
		if err := f.onThread(f.prepareForContainers); err != nil {
			return nil, fmt.Errorf("prepare for containers: %w", err)
		}
	}
	if err := f.onThread(func() error { return f.restrictThread(opts) }); err != nil {
		return nil, err
	}
	return f, nil
}

// onThread runs job on the forking thread, and waits for it.
func (f *forker) onThread(job func() error) error {
	result := make(chan error)
	f.jobs <- func() { result <- job() }
	return <-result
}

// restrictThread puts the workload's restrictions on the forking thread, where it must run.
func (f *forker) restrictThread(opts Options) error {
	if opts.NoNewPrivileges {
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return err
		}
	}
	f.tagIsLocked = lockTag() == nil // this may need CAP_SYS_ADMIN, which is dropped below
	if err := unix.SchedGetaffinity(0, &f.allCPUs); err != nil {
		return err
	}
	kept := workloadCapabilities
	if opts.Containers {
		kept = slices.Concat(kept, engineCapabilities)
	}
	if err := narrowBoundingSet(kept); err != nil {
		return err
	}
	return narrowOwnSets()
}

// fork starts a program with a new tag. A child can only inherit its tag, its process limit and its OOM score, so
// the agent takes those on for the moment of the fork.
func (f *forker) fork(program string, args []string, attr *syscall.ProcAttr, maxProcesses int) (process, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lastTag--
	restoreTag := setSoftLimit(unix.RLIMIT_RSS, f.lastTag) // not on the forking thread, where lockTag prevents this
	defer restoreTag()

	var p process
	err := f.onThread(func() (err error) {
		p, err = f.forkOnThreadLocked(program, args, attr, maxProcesses)
		return err
	})
	select {
	case f.forked <- struct{}{}:
	default:
	}
	return p, err
}

// forkOnThreadLocked is the part of fork that runs on the forking thread, while fork holds f.mu.
func (f *forker) forkOnThreadLocked(
	program string, args []string, attr *syscall.ProcAttr, maxProcesses int,
) (process, error) {
	if maxProcesses > 0 {
		restoreLimit := setSoftLimit(unix.RLIMIT_NPROC, uint64(maxProcesses+ownThreads(attr)))
		defer restoreLimit()
	}
	f.setOOMScore(stub.WorkloadOOMScore)
	defer f.setOOMScore(f.agentOOMScore)

	if f.commandCgroup != nil {
		attr.Sys.UseCgroupFD = true
		attr.Sys.CgroupFD = int(f.commandCgroup.Fd())
	}
	oomKills := f.oomKills()
	pid, err := syscall.ForkExec(program, args, attr)
	if err != nil {
		return process{}, err
	}
	status := make(chan unix.WaitStatus, 1)
	f.waiting[pid] = status
	return process{pid: pid, tag: f.lastTag, status: status, oomKillsAtStart: oomKills}, nil
}

// ownThreads estimates how many of the agent's threads count against the process limit of the command's user.
func ownThreads(attr *syscall.ProcAttr) int {
	if attr.Sys.Credential.Uid != 0 {
		return 0
	}
	n, _ := runtime.ThreadCreateProfile(nil)
	return n
}

// setSoftLimit sets a resource limit of the agent until restore is called. It ignores a failure, since the host
// enforces limits of its own.
func setSoftLimit(resource int, value uint64) (restore func()) {
	var old unix.Rlimit
	if unix.Getrlimit(resource, &old) != nil {
		return func() {}
	}
	_ = unix.Setrlimit(resource, &unix.Rlimit{Cur: min(value, old.Max), Max: old.Max})
	return func() { _ = unix.Setrlimit(resource, &old) }
}

// setOOMScore sets the agent's own score. If the kernel refuses, the agent's small size still protects it.
func (f *forker) setOOMScore(score string) {
	if f.oomScoreFile != nil {
		_, _ = f.oomScoreFile.WriteAt([]byte(score), 0)
	}
}

// reap runs for ever. It waits for an exit without reaping, so that it holds no lock while it waits.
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

// reapExited reaps every process that has exited, and delivers the status of those that are commands.
func (f *forker) reapExited() {
	f.reapMu.Lock()
	defer f.reapMu.Unlock()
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

// signal sends sig to p. It cannot reach an unrelated process, since a pid is not reused until it has been reaped.
func (f *forker) signal(p process, sig unix.Signal) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.waiting[p.pid] == nil {
		return unix.ESRCH
	}
	return unix.Kill(p.pid, sig)
}

// signalOnRestore records that p is to get sig after each restore from memory. Zero means no signal.
func (f *forker) signalOnRestore(p process, sig unix.Signal) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if sig != 0 && f.waiting[p.pid] != nil {
		f.onRestore[p.pid] = sig
	}
}

// sendRestoreSignals is called before the thaw, so that the signal is the first thing that a restored command sees.
func (f *forker) sendRestoreSignals() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for pid, sig := range f.onRestore {
		_ = unix.Kill(pid, sig) // the process has not been reaped, so it exists
	}
}
