//go:build linux

package procwatch

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/provider"
)

const (
	// maxQueued is how many started programs may wait to be reported.
	maxQueued = 4096
	// maxCommandLine is how many bytes of a program's arguments are reported.
	maxCommandLine = 128 << 10
)

// A Watcher reports the programs that start below one process. It must be closed.
type Watcher struct {
	root int
	// namespace is the PID namespace of root. An id that has passed to a process outside it is not described.
	namespace string
	report    func(provider.Sighting)

	// events is nil if the watcher samples. Otherwise started gets the id of each process that has called execve.
	events  *feed
	started chan int
	// missed counts what did not fit in started, and isBehind is set if the kernel dropped events.
	missed   atomic.Int64
	isBehind atomic.Bool

	closing chan struct{}
	running sync.WaitGroup
}

// Watch calls report for each program that starts from now on below the process root, which must adopt its orphans.
func Watch(root int, report func(provider.Sighting)) (*Watcher, error) {
	return watch(root, report, joinFeed)
}

// watch is Watch with a choice of feed, so that a test can force sampling.
func watch(root int, report func(provider.Sighting), joinFeed func(*Watcher) *feed) (_ *Watcher, err error) {
	w := &Watcher{root: root, report: report, started: make(chan int, maxQueued), closing: make(chan struct{})}
	if w.namespace, err = os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", root)); err != nil {
		return nil, err
	}
	w.events = joinFeed(w)
	if w.events != nil {
		w.running.Go(w.reportEvents)
		return w, nil
	}
	if _, err := os.Stat(fmt.Sprintf("/proc/%d/task/%[1]d/children", root)); err != nil {
		return nil, err
	}
	known := w.sample(nil, func(provider.Sighting) {})
	w.running.Go(func() { w.reportSamples(known) })
	return w, nil
}

// reportSamples takes a sample at each interval until the watcher is closed. known is the sample before the first.
func (w *Watcher) reportSamples(known map[fingerprint]bool) {
	ticks := time.Tick(sampleInterval)
	for {
		select {
		case <-ticks:
			known = w.sample(known, w.report)
		case <-w.closing:
			return
		}
	}
}

// IsSampling reports whether the watcher lists processes at intervals, because the kernel's events could not be had.
func (w *Watcher) IsSampling() bool { return w.events == nil }

// Close stops the watcher. It returns once every event that the kernel has sent has been reported.
func (w *Watcher) Close() {
	if w.events != nil {
		w.events.leave(w)
		close(w.started)
	}
	close(w.closing)
	w.running.Wait()
}

// notify queues pid for reportEvents. It never blocks, since one feed serves every sandbox. A pid of zero only wakes
// the watcher.
func (w *Watcher) notify(pid int) {
	select {
	case w.started <- pid:
	default:
		if pid != 0 {
			w.missed.Add(1)
		}
	}
}

// reportEvents reports each process that notify queues, and any gaps, until w.started is closed.
func (w *Watcher) reportEvents() {
	for isOpen := true; isOpen; {
		var pid int
		pid, isOpen = <-w.started
		if pid != 0 {
			w.report(w.describe(pid))
		}
		n := w.missed.Swap(0)
		wasBehind := w.isBehind.Swap(false)
		if wasBehind || n > 0 {
			w.report(provider.Sighting{Kind: provider.Missed, Count: n})
		}
	}
}

// A fingerprint is a digest of a process's id, program and arguments.
type fingerprint [sha256.Size]byte

// sample lists the processes, reports those that are not in known, and returns the fingerprints of all.
func (w *Watcher) sample(known map[fingerprint]bool, report func(provider.Sighting)) map[fingerprint]bool {
	seen := map[fingerprint]bool{}
	for _, pid := range Descendants(w.root) {
		s := w.describe(pid)
		if s.Path == "" {
			continue
		}
		key := fingerprint(sha256.Sum256(fmt.Appendf(nil, "%d %q %q", pid, s.Path, s.Args)))
		seen[key] = true
		if !known[key] {
			report(s)
		}
	}
	return seen
}

// isInNamespace reports whether pid is in the PID namespace of the watcher's root.
func (w *Watcher) isInNamespace(pid int) bool {
	namespace, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", pid))
	return namespace == w.namespace
}

// describe reads the details of a process from /proc. The result is zero if the process has gone, or is in another
// namespace.
func (w *Watcher) describe(pid int) (s provider.Sighting) {
	dir, err := os.OpenRoot("/proc/" + strconv.Itoa(pid)) // stays with this process, even if its id is reused
	if err != nil {
		return s
	}
	defer dir.Close()
	if namespace, _ := dir.Readlink("ns/pid"); namespace != w.namespace {
		return s
	}
	// The process may exit at any point, so each detail is optional.
	if file, err := dir.Open("cmdline"); err == nil {
		if text, _ := io.ReadAll(io.LimitReader(file, maxCommandLine)); len(text) > 0 {
			s.Args = strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
		}
		file.Close()
	}
	s.Path, _ = dir.Readlink("exe")
	s.Dir, _ = dir.Readlink("cwd")
	status, _ := dir.ReadFile("status")
	s.PID = innerPID(status)
	s.Parent = InnerPID(lastNumber(status, "PPid"))
	return s
}
