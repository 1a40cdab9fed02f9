//go:build linux

package procwatch

import (
	"cmp"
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
	maxQueued      = 4096
	maxCommandLine = 128 << 10
)

// A Watcher must be closed.
type Watcher struct {
	root int
	// namespace is the root's. A number that has passed to a process outside it shows nothing.
	namespace string
	report    func(provider.Sighting)

	// events is nil if it samples.
	events  *feed
	started chan int
	// missed counts what did not fit in started, and isBehind is set if the kernel dropped events.
	missed   atomic.Int64
	isBehind atomic.Bool

	closing chan struct{}
	running sync.WaitGroup
}

// Watch reports what starts from now on below root, which must adopt its orphans.
func Watch(root int, report func(provider.Sighting)) (*Watcher, error) {
	return watch(root, report, join)
}

func watch(root int, report func(provider.Sighting), join func(*Watcher) *feed) (_ *Watcher, err error) {
	w := &Watcher{root: root, report: report, started: make(chan int, maxQueued), closing: make(chan struct{})}
	if w.namespace, err = os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", root)); err != nil {
		return nil, err
	}
	if w.events = join(w); w.events != nil {
		w.running.Go(w.follow)
		return w, nil
	}
	if _, err := os.Stat(fmt.Sprintf("/proc/%d/task/%[1]d/children", root)); err != nil {
		return nil, err
	}
	known := w.sample(nil, func(provider.Sighting) {})
	w.running.Go(func() {
		for ticks := time.Tick(sampleInterval); ; known = w.sample(known, report) {
			select {
			case <-ticks:
			case <-w.closing:
				return
			}
		}
	})
	return w, nil
}

// IsSampling reports whether the kernel's events could not be had.
func (w *Watcher) IsSampling() bool { return w.events == nil }

// Close returns once all that the kernel has told of has been reported.
func (w *Watcher) Close() {
	if w.events != nil {
		w.events.leave(w)
		close(w.started)
	}
	close(w.closing)
	w.running.Wait()
}

// tell never waits, since one feed serves every sandbox. A pid of zero only wakes the watcher.
func (w *Watcher) tell(pid int) {
	select {
	case w.started <- pid:
	default:
		if pid != 0 {
			w.missed.Add(1)
		}
	}
}

func (w *Watcher) follow() {
	for isOpen := true; isOpen; {
		var pid int
		if pid, isOpen = <-w.started; pid != 0 {
			w.report(w.describe(pid))
		}
		if n := w.missed.Swap(0); w.isBehind.Swap(false) || n > 0 {
			w.report(provider.Sighting{Kind: provider.Missed, Count: n})
		}
	}
}

type likeness [sha256.Size]byte

func (w *Watcher) sample(known map[likeness]bool, report func(provider.Sighting)) map[likeness]bool {
	seen := map[likeness]bool{}
	for _, pid := range Descendants(w.root) {
		if s := w.describe(pid); s.Path != "" {
			l := likeness(sha256.Sum256(fmt.Appendf(nil, "%d %q %q", pid, s.Path, s.Args)))
			if seen[l] = true; !known[l] {
				report(s)
			}
		}
	}
	return seen
}

func (w *Watcher) holds(pid int) bool {
	namespace, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", pid))
	return namespace == w.namespace
}

func (w *Watcher) describe(pid int) (s provider.Sighting) {
	dir, err := os.OpenRoot("/proc/" + strconv.Itoa(pid)) // which stays that one process's
	if err != nil {
		return s
	}
	defer dir.Close()
	if namespace, _ := dir.Readlink("ns/pid"); namespace != w.namespace {
		return s
	}
	// Any of these may have just gone.
	if file, err := dir.Open("cmdline"); err == nil {
		if text, _ := io.ReadAll(io.LimitReader(file, maxCommandLine)); len(text) > 0 {
			s.Args = strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
		}
		file.Close()
	}
	s.Path, _ = dir.Readlink("exe")
	s.Dir, _ = dir.Readlink("cwd")
	status, _ := dir.ReadFile("status")
	s.PID, s.Parent = innerPID(status), InnerPID(lastNumber(status, "PPid"))
	return s
}

func lastNumber(status []byte, name string) int {
	_, rest, _ := strings.Cut(string(status), "\n"+name+":")
	line, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.Atoi(line[strings.LastIndexByte(line, '\t')+1:])
	return n
}

// innerPID has only the one number on gVisor, where the watcher is in the same namespace.
func innerPID(status []byte) int {
	return cmp.Or(lastNumber(status, "NSpid"), lastNumber(status, "Pid"))
}

// InnerPID is a process's number in its own namespace, or zero if it has gone.
func InnerPID(pid int) int {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return innerPID(status)
}

// Children lists a process's.
func Children(pid int) (all []int) {
	tasks := fmt.Sprintf("/proc/%d/task/", pid)
	threads, _ := os.ReadDir(tasks) // one that has gone has none
	for _, thread := range threads {
		children, _ := os.ReadFile(tasks + thread.Name() + "/children")
		for field := range strings.FieldsSeq(string(children)) {
			if child, err := strconv.Atoi(field); err == nil {
				all = append(all, child)
			}
		}
	}
	return all
}

// Descendants lists all below a process, the nearest first.
func Descendants(pid int) []int {
	const most = 1 << 16 // they may multiply as fast as they are listed
	all := Children(pid)
	for i := 0; i < len(all) && len(all) < most; i++ {
		all = append(all, Children(all[i])...)
	}
	return all
}
