//go:build linux

package procwatch

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// These are from linux/connector.h and linux/cn_proc.h.
const (
	procConnector      = 1
	opListen, opIgnore = 1, 2

	ackEvent, forkEvent, execEvent, exitEvent = 0, 1, 2, 0x80000000

	// The offsets in a message of the acknowledgement's number, the event's kind and its data.
	ackAt, kindAt, dataAt = 28, 36, 52
)

const (
	// socketBuffer is the size that is requested for the socket's receive buffer.
	socketBuffer = 8 << 20
	// maxBacklog is more messages than socketBuffer holds.
	maxBacklog = 1 << 16
	// minSweep is the fewest members at which a feed looks for those that have gone.
	minSweep = 1024
)

// A feed is a socket that receives the kernel's events for every process. Each such socket gets all events, so the
// watchers share one feed. The lock of shared guards its fields.
type feed struct {
	file *os.File
	fd   int
	// message is the last message that was read.
	message [256]byte
	reading sync.WaitGroup

	watchers map[*Watcher]bool
	// members has each process that belongs to a watcher, by its id.
	members map[int]member
	// sweepAt is the number of members at which to look for those that have gone.
	sweepAt int
	// gone lists members that no longer exist, but whose events may still be waiting.
	gone []int
	// isStale says that the kernel has dropped events, so that members may be wrong.
	isStale bool
}

// A member is a process, with the watcher that it belongs to.
type member struct {
	*Watcher
	// hasExited says that the process's first thread has exited. Other threads may outlive it.
	hasExited bool
}

// shared holds the feed, which is nil while no watcher uses it. Its mutex guards that pointer and the feed's fields.
var shared struct {
	sync.Mutex
	*feed
}

// joinFeed adds w to the shared feed, which it opens if need be. It returns nil if the kernel's events cannot be had,
// as in a container.
func joinFeed(w *Watcher) *feed {
	shared.Lock()
	defer shared.Unlock()
	if shared.feed == nil {
		shared.feed = openFeed()
	}
	if shared.feed == nil {
		return nil
	}
	shared.watchers[w] = true
	shared.addTreeLocked(w)
	return shared.feed
}

// addTreeLocked makes members of the root of w and all its descendants.
func (f *feed) addTreeLocked(w *Watcher) {
	for _, pid := range append(Descendants(w.root), w.root) {
		f.members[pid] = member{Watcher: w}
	}
}

// openFeed subscribes to the kernel's events, and starts the goroutine that reads them. It returns nil on failure.
func openFeed() *feed {
	const kind = unix.SOCK_DGRAM | unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK
	fd, err := unix.Socket(unix.AF_NETLINK, kind, unix.NETLINK_CONNECTOR)
	if err != nil {
		return nil
	}
	f := &feed{
		file: os.NewFile(uintptr(fd), "process events"), fd: fd,
		watchers: map[*Watcher]bool{}, members: map[int]member{}, sweepAt: minSweep,
	}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer) // a smaller one drops events sooner
	}
	raw, err := f.file.SyscallConn()
	if err != nil || !f.subscribe() {
		f.file.Close()
		return nil
	}
	f.reading.Go(func() {
		_ = raw.Read(func(uintptr) bool { // returns when the file is closed
			for more := true; more; {
				shared.Lock()
				more = shared.feed == f && f.receiveLocked()
				shared.Unlock()
			}
			return false
		})
	})
	return f
}

// sendRequest sends opListen or opIgnore, and reports whether the kernel acknowledged an opListen. The kernel answers
// at once or, to a process in another namespace, never.
func (f *feed) sendRequest(op uint32) bool {
	const length = 40
	number := rand.Uint32()
	request, _ := binary.Append(nil, binary.NativeEndian, struct {
		unix.NlMsghdr
		Index, Value, Seq, Ack uint32
		Length, Flags          uint16
		Op                     uint32
	}{unix.NlMsghdr{Len: length, Type: unix.NLMSG_DONE}, procConnector, 1, 0, number, 4, 0, op}) // its size is fixed
	if unix.Sendto(f.fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}) != nil || op == opIgnore {
		return false
	}
	for range maxBacklog {
		isEvent, err := f.read()
		if err != nil {
			break
		}
		if isEvent && f.field(kindAt) == ackEvent && f.field(ackAt) == number+1 {
			return f.field(dataAt) == 0
		}
	}
	return false
}

// read reads one message into f.message, and reports whether that is an event from the kernel.
func (f *feed) read() (isEvent bool, _ error) {
	n, from, err := unix.Recvfrom(f.fd, f.message[:], 0)
	sender, ok := from.(*unix.SockaddrNetlink)
	return ok && sender.Pid == 0 && n >= dataAt+16, err
}

// field returns the 32-bit number at an offset in f.message.
func (f *feed) field(at int) uint32 { return binary.NativeEndian.Uint32(f.message[at:]) }

// receiveLocked handles one message, and reports whether there may be more.
func (f *feed) receiveLocked() bool {
	isEvent, err := f.read()
	switch {
	case errors.Is(err, unix.ENOBUFS):
		if !f.isStale {
			f.reportGapLocked()
		}
		f.isStale = true
		return true
	case errors.Is(err, unix.EAGAIN):
		return f.catchUpLocked()
	case !isEvent:
		return err == nil || errors.Is(err, unix.EINTR)
	}
	thread := int(f.field(dataAt))
	pid := int(f.field(dataAt + 4))
	m, isMember := f.members[pid]
	switch f.field(kindAt) {
	case forkEvent:
		childThread := int(f.field(dataAt + 8))
		child := int(f.field(dataAt + 12))
		if childThread == child { // otherwise only a thread was started
			f.noteForkLocked(m.Watcher, child)
		}
	case execEvent:
		if isMember {
			f.members[pid] = member{Watcher: m.Watcher}
			m.notify(pid)
		}
	case exitEvent:
		if isMember && thread == pid {
			f.members[pid] = member{Watcher: m.Watcher, hasExited: true}
		}
	}
	return true
}

// reportGapLocked tells every watcher that events were dropped.
func (f *feed) reportGapLocked() {
	for w := range f.watchers {
		w.isBehind.Store(true)
		w.notify(0)
	}
}

// catchUpLocked runs when no event is waiting. It forgets the members that have gone and, if events were dropped,
// lists all members afresh. It reports whether new events may be waiting by then.
func (f *feed) catchUpLocked() bool {
	for _, pid := range f.gone {
		if f.members[pid].hasExited {
			delete(f.members, pid)
		}
	}
	if f.gone != nil {
		f.gone = nil
		f.sweepAt = max(minSweep, 2*len(f.members))
	}
	if !f.isStale {
		return false
	}
	clear(f.members)
	for w := range f.watchers {
		f.addTreeLocked(w)
	}
	f.reportGapLocked()
	f.isStale = false
	return true
}

// noteForkLocked handles the start of the process child. parent is the watcher of the process that forked, or nil.
func (f *feed) noteForkLocked(parent *Watcher, child int) {
	if m, ok := f.members[child]; ok && m.hasExited { // the id has been given out again
		f.gone = slices.DeleteFunc(f.gone, func(pid int) bool { return pid == child })
	}
	if parent == nil {
		// The event of a member's own fork may have been waiting when addTreeLocked added the member.
		if m, ok := f.members[child]; ok && (m.hasExited || !m.isInNamespace(child)) {
			delete(f.members, child)
		}
		return
	}
	f.members[child] = member{Watcher: parent}
	if len(f.members) >= f.sweepAt {
		f.sweepLocked()
	}
}

// sweepLocked lists in f.gone the members that no longer exist, for catchUpLocked to remove.
func (f *feed) sweepLocked() {
	f.gone = f.gone[:0]
	for pid, m := range f.members {
		if m.hasExited && errors.Is(unix.Kill(pid, 0), unix.ESRCH) {
			f.gone = append(f.gone, pid)
		}
	}
	f.sweepAt = max(minSweep, 2*len(f.members))
}

// leave delivers the events that are waiting, and removes w. The last watcher to leave closes the feed.
func (f *feed) leave(w *Watcher) {
	shared.Lock()
	for range maxBacklog {
		if !f.receiveLocked() {
			break
		}
	}
	for pid, m := range f.members {
		if m.Watcher == w {
			delete(f.members, pid)
		}
	}
	delete(f.watchers, w)
	isLast := len(f.watchers) == 0
	if isLast {
		f.sendRequest(opIgnore)
		shared.feed = nil
	}
	shared.Unlock()
	if isLast {
		f.file.Close()
		f.reading.Wait()
	}
}

// subscribe asks the kernel for process events, and reports whether it agreed.
func (f *feed) subscribe() bool {
	if unix.Bind(f.fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: procConnector}) != nil {
		return false
	}
	return f.sendRequest(opListen)
}
