//go:build linux

package limiter

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/memwatch"
)

// A meter measures a sandbox. It is a containerMeter or a userKernelMeter.
type meter interface {
	Measure(threshold int64) sample
}

// A Limiter is the state of [Run].
type Limiter struct {
	sharesKernel bool
	maxTasks     int
	watch        *memwatch.Watch
	// agentHasKilled gets a value when the Client has answered a WantsKill.
	agentHasKilled chan struct{}

	// sendMu guards owner, and ownerGone, which is closed when that connection has ended.
	sendMu    sync.Mutex
	owner     *json.Encoder
	ownerGone chan struct{}

	// mu guards the fields below it.
	mu       sync.Mutex
	memory   Memory
	meter    meter
	activity *activityTracker
	last     sample
}

// Run starts to enforce cfg on the sandbox whose first process is initPID, and to answer the [Client] on conn.
// Both go on for as long as this process lives, which must be the first of the sandbox's PID namespace.
func Run(conn io.ReadWriteCloser, cfg Config, initPID int) (*Limiter, error) {
	if os.Getpid() != 1 {
		return nil, errors.New("refusing to enforce limits outside a PID namespace")
	}
	l := &Limiter{
		sharesKernel: cfg.SharesKernel, maxTasks: cfg.Tasks,
		watch: memwatch.New(0), agentHasKilled: make(chan struct{}, 1),
	}
	if err := l.attach(cfg, initPID); err != nil {
		return nil, fmt.Errorf("watch the sandbox's memory and processes: %w", err)
	}
	l.setMemory(cfg.Memory)
	l.watch.GiveUp = func() { l.end(outOfMemory) }
	kill := l.askAgentToKill
	if cfg.SharesKernel {
		kill = l.killLargest
	}
	l.Serve(conn)
	go l.watch.Run(nil, l.check, kill)
	return l, nil
}

// Serve answers the [Client] on conn in the background, in place of any earlier one, and closes conn at its end.
func (l *Limiter) Serve(conn io.ReadWriteCloser) {
	gone := make(chan struct{})
	l.sendMu.Lock()
	defer l.sendMu.Unlock()
	l.owner = json.NewEncoder(conn)
	l.ownerGone = gone
	go func() {
		defer conn.Close()
		defer close(gone)
		l.serve(json.NewDecoder(conn))
	}()
}

// attach makes the activity tracker, and the meter that suits the guest.
func (l *Limiter) attach(cfg Config, initPID int) (err error) {
	l.activity, err = newActivityTracker()
	if err != nil {
		return err
	}
	if !cfg.SharesKernel {
		l.meter = newUserKernelMeter(initPID)
		return nil
	}
	l.meter, err = newContainerMeter(initPID, cfg.Tmpfs)
	return err
}

// setMemory changes the limits on memory. A limit of zero becomes one that cannot be reached.
func (l *Limiter) setMemory(memory Memory) {
	l.mu.Lock()
	defer l.mu.Unlock()
	memory.Threshold = cmp.Or(memory.Threshold, math.MaxInt64)
	memory.Ceiling = cmp.Or(memory.Ceiling, math.MaxInt64)
	l.memory = memory
	l.watch.SetCannotFree(memory.CannotFree)
	l.watch.SetThreshold(memory.Threshold)
}

// check returns the workload's use of memory, and ends a sandbox that no kill of a process can bring within its limits.
func (l *Limiter) check() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.last.Workload <= l.memory.Threshold && l.activity.IsIdle() {
		return l.last.Workload
	}
	l.activity.Mark()
	l.last = l.meter.Measure(l.memory.Threshold)
	if l.killReasonLocked(l.last) == "" {
		return l.last.Workload
	}
	// A sample is not taken in one instant, and may have counted twice what moved meanwhile.
	l.last = l.meter.Measure(l.memory.Threshold)
	if why := l.killReasonLocked(l.last); why != "" {
		l.end(why)
	}
	return l.last.Workload
}

// killReasonLocked returns why the whole sandbox must be killed, or "". Only the memory that no kill of a process
// would free counts against the ceiling.
func (l *Limiter) killReasonLocked(measured sample) killReason {
	stuck := measured.Workload + measured.Overhead
	for _, candidate := range measured.Candidates {
		stuck -= candidate.Bytes
	}
	switch {
	case stuck > l.memory.Ceiling:
		return outOfMemory
	case l.maxTasks > 0 && measured.Tasks > l.maxTasks:
		return tooManyTasks
	}
	return ""
}

// killLargest kills as many processes as it takes to get under the threshold, if a second sample confirms the need.
func (l *Limiter) killLargest() {
	l.mu.Lock()
	defer l.mu.Unlock()
	measured := l.meter.Measure(l.memory.Threshold)
	excess := measured.Workload - l.memory.Threshold
	for _, candidate := range measured.Candidates {
		if excess <= 0 {
			return
		}
		for _, pid := range candidate.PIDs {
			_ = unix.Kill(pid, unix.SIGKILL) // the process may have exited
		}
		excess -= candidate.Bytes
	}
}

// askAgentToKill waits for the owner's answer. If none comes, the ceiling or the watch's GiveUp ends the sandbox.
func (l *Limiter) askAgentToKill() {
	ownerGone := l.send(report{WantsKill: true})
	select {
	case <-l.agentHasKilled:
	case <-ownerGone: // the watch asks again, and so asks the next owner
	}
}

// end tells the owner why, and then kills every process in this PID namespace but the supervisor.
func (l *Limiter) end(why killReason) {
	l.send(report{Ending: why})
	_ = unix.Kill(-1, unix.SIGKILL) // there may be none left
}

// send sends r to the owner, with the current count of kills. The result is closed once that owner has gone.
func (l *Limiter) send(r report) (ownerGone <-chan struct{}) {
	l.sendMu.Lock()
	defer l.sendMu.Unlock()
	r.Kills = l.watch.Kills()
	_ = l.owner.Encode(r) // the limits hold without an owner too
	return l.ownerGone
}

// serve answers the owner's requests until its connection ends.
func (l *Limiter) serve(requests *json.Decoder) {
	for {
		var req request
		if requests.Decode(&req) != nil {
			return
		}
		if req.HasKilled {
			l.agentHasKilled <- struct{}{}
			continue
		}
		if req.Memory != nil {
			l.setMemory(*req.Memory)
		}
		answer := report{ID: req.ID}
		if req.Measure {
			answer.Usage = l.usage()
		}
		l.send(answer)
	}
}

// usage takes an exact measurement.
func (l *Limiter) usage() Usage {
	l.mu.Lock()
	defer l.mu.Unlock()
	measured := l.meter.Measure(0)
	return Usage{Workload: measured.Workload, Total: measured.Workload + measured.Overhead}
}
