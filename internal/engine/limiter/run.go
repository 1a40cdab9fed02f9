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

	"github.com/sandbox/sandbox/internal/engine/procmem"
	"github.com/sandbox/sandbox/internal/sys/shed"
)

// A meter is a [procmem.Container] or a [procmem.UserKernel].
type meter interface {
	Measure(threshold int64) procmem.Sample
}

type limiter struct {
	sharesKernel bool
	mostTasks    int
	watch        *shed.Watch
	hasShed      chan struct{}

	sending sync.Mutex
	owner   *json.Encoder

	// mu guards the fields below it.
	mu       sync.Mutex
	memory   Memory
	meter    meter
	activity *procmem.Activity
	last     procmem.Sample
}

// Run starts to enforce cfg on the sandbox whose first process is guest, and to answer the [Client] on conn.
// Both go on for as long as this process lives, which must be the first of the sandbox's PID namespace.
func Run(conn io.ReadWriter, cfg Config, guest int) error {
	if os.Getpid() != 1 {
		return errors.New("refusing to enforce limits outside a PID namespace")
	}
	l := &limiter{
		sharesKernel: cfg.SharesKernel, mostTasks: cfg.Tasks,
		watch: shed.Above(0), hasShed: make(chan struct{}, 1), owner: json.NewEncoder(conn),
	}
	if err := l.attach(cfg, guest); err != nil {
		return fmt.Errorf("watch the sandbox's memory and processes: %w", err)
	}
	l.setMemory(cfg.Memory)
	l.watch.GiveUp = func() { l.end(outOfMemory) }
	kill := l.askAgentToKill
	if cfg.SharesKernel {
		kill = l.killLargest
	}
	go l.watch.Run(nil, l.check, kill)
	go l.serve(json.NewDecoder(conn))
	return nil
}

func (l *limiter) attach(cfg Config, guest int) (err error) {
	l.activity, err = procmem.NewActivity()
	if err != nil {
		return err
	}
	if !cfg.SharesKernel {
		l.meter = procmem.NewUserKernel(guest)
		return nil
	}
	l.meter, err = procmem.NewContainer(guest, cfg.Tmpfs)
	return err
}

func (l *limiter) setMemory(memory Memory) {
	l.mu.Lock()
	defer l.mu.Unlock()
	memory.Threshold = cmp.Or(memory.Threshold, math.MaxInt64)
	memory.Ceiling = cmp.Or(memory.Ceiling, math.MaxInt64)
	l.memory = memory
	l.watch.Excuse(memory.IsExcused)
	l.watch.Move(memory.Threshold)
}

// check returns the workload's use of memory, and ends a sandbox that no kill of a process can bring within its limits.
func (l *limiter) check() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.last.Workload <= l.memory.Threshold && l.activity.IsIdle() {
		return l.last.Workload
	}
	l.activity.Mark()
	l.last = l.meter.Measure(l.memory.Threshold)
	if l.endingForLocked(l.last) == "" {
		return l.last.Workload
	}
	// A sample is not taken in one instant, and may have counted twice what moved meanwhile.
	l.last = l.meter.Measure(l.memory.Threshold)
	if why := l.endingForLocked(l.last); why != "" {
		l.end(why)
	}
	return l.last.Workload
}

func (l *limiter) endingForLocked(sample procmem.Sample) ending {
	stuck := sample.Workload + sample.Overhead
	for _, holder := range sample.Holders {
		stuck -= holder.Bytes
	}
	switch {
	case stuck > l.memory.Ceiling:
		return outOfMemory
	case l.mostTasks > 0 && sample.Tasks > l.mostTasks:
		return tooManyTasks
	}
	return ""
}

// killLargest kills as many processes as it takes to get under the threshold, if a second sample confirms the need.
func (l *limiter) killLargest() {
	l.mu.Lock()
	defer l.mu.Unlock()
	sample := l.meter.Measure(l.memory.Threshold)
	excess := sample.Workload - l.memory.Threshold
	for _, holder := range sample.Holders {
		if excess <= 0 {
			return
		}
		for _, pid := range holder.PIDs {
			_ = unix.Kill(pid, unix.SIGKILL) // it may have exited
		}
		excess -= holder.Bytes
	}
}

// askAgentToKill waits for the owner's answer. If none comes, the ceiling or the watch's GiveUp ends the sandbox.
func (l *limiter) askAgentToKill() {
	l.send(report{Shed: true})
	<-l.hasShed
}

// end kills every process in our PID namespace but this one.
func (l *limiter) end(why ending) {
	l.send(report{Ending: why})
	_ = unix.Kill(-1, unix.SIGKILL) // there may be none left
}

func (l *limiter) send(r report) {
	l.sending.Lock()
	defer l.sending.Unlock()
	r.Kills = l.watch.Kills()
	_ = l.owner.Encode(r) // the limits hold without an owner too
}

func (l *limiter) serve(requests *json.Decoder) {
	for {
		var req request
		if requests.Decode(&req) != nil {
			return
		}
		if req.HasShed {
			l.hasShed <- struct{}{}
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

func (l *limiter) usage() Usage {
	l.mu.Lock()
	defer l.mu.Unlock()
	sample := l.meter.Measure(0)
	return Usage{Workload: sample.Workload, Total: sample.Workload + sample.Overhead}
}
