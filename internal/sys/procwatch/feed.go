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
	procConnector  = 1
	listen, ignore = 1, 2

	ackEvent, forkEvent, execEvent, exitEvent = 0, 1, 2, 0x80000000

	// The offsets in a message of the acknowledgement's number, the event's kind and its data.
	ackAt, kindAt, dataAt = 28, 36, 52
)

const (
	socketBuffer = 8 << 20
	// mostBacklog is more messages than that holds.
	mostBacklog = 1 << 16
	minSweep    = 1024
)

// A feed is the kernel's events for every process. Each socket gets them all, so watchers share one.
type feed struct {
	file    *os.File
	fd      int
	message [256]byte
	reading sync.WaitGroup

	watchers map[*Watcher]bool
	members  map[int]member
	sweepAt  int
	// gone are members that may still have events waiting, and isStale says that some were dropped.
	gone    []int
	isStale bool
}

type member struct {
	*Watcher
	// hasExited is of its first thread, which others may outlive.
	hasExited bool
}

// shared guards the feed, if there is one, and all in it.
var shared struct {
	sync.Mutex
	*feed
}

// join returns nil if the events cannot be had, as in a container.
func join(w *Watcher) *feed {
	shared.Lock()
	defer shared.Unlock()
	if shared.feed == nil {
		if shared.feed = openFeed(); shared.feed == nil {
			return nil
		}
	}
	shared.watchers[w] = true
	shared.enrol(w)
	return shared.feed
}

func (f *feed) enrol(w *Watcher) {
	for _, pid := range append(Descendants(w.root), w.root) {
		f.members[pid] = member{Watcher: w}
	}
}

func openFeed() *feed {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_CONNECTOR)
	if err != nil {
		return nil
	}
	f := &feed{file: os.NewFile(uintptr(fd), "process events"), fd: fd, watchers: map[*Watcher]bool{}, members: map[int]member{}, sweepAt: minSweep}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer) // a smaller one drops events sooner
	}
	raw, err := f.file.SyscallConn()
	if err != nil || unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: procConnector}) != nil || !f.ask(listen) {
		f.file.Close()
		return nil
	}
	f.reading.Go(func() {
		_ = raw.Read(func(uintptr) bool { // it ends with the file
			for more := true; more; {
				shared.Lock()
				more = shared.feed == f && f.receive()
				shared.Unlock()
			}
			return false
		})
	})
	return f
}

// ask reports whether the kernel agreed. It answers at once or, from another namespace, never.
func (f *feed) ask(op uint32) bool {
	const length = 40
	number := rand.Uint32()
	request, _ := binary.Append(nil, binary.NativeEndian, struct {
		unix.NlMsghdr
		Index, Value, Seq, Ack uint32
		Length, Flags          uint16
		Op                     uint32
	}{unix.NlMsghdr{Len: length, Type: unix.NLMSG_DONE}, procConnector, 1, 0, number, 4, 0, op}) // its size is fixed
	if unix.Sendto(f.fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}) != nil || op == ignore {
		return false
	}
	for range mostBacklog {
		if isEvent, err := f.read(); err != nil {
			break
		} else if isEvent && f.field(kindAt) == ackEvent && f.field(ackAt) == number+1 {
			return f.field(dataAt) == 0
		}
	}
	return false
}

func (f *feed) read() (isEvent bool, _ error) {
	n, from, err := unix.Recvfrom(f.fd, f.message[:], 0)
	sender, ok := from.(*unix.SockaddrNetlink)
	return ok && sender.Pid == 0 && n >= dataAt+16, err
}

func (f *feed) field(at int) uint32 { return binary.NativeEndian.Uint32(f.message[at:]) }

// receive handles one message, and reports whether there may be more.
func (f *feed) receive() bool {
	isEvent, err := f.read()
	switch {
	case errors.Is(err, unix.ENOBUFS):
		if !f.isStale {
			f.admitGap()
		}
		f.isStale = true
		return true
	case errors.Is(err, unix.EAGAIN):
		return f.catchUp()
	case !isEvent:
		return err == nil || errors.Is(err, unix.EINTR)
	}
	thread, pid := int(f.field(dataAt)), int(f.field(dataAt+4))
	m, isMember := f.members[pid]
	switch f.field(kindAt) {
	case forkEvent:
		if childThread, child := f.field(dataAt+8), int(f.field(dataAt+12)); int(childThread) == child {
			f.noteFork(m.Watcher, child)
		}
	case execEvent:
		if isMember {
			f.members[pid] = member{Watcher: m.Watcher}
			m.tell(pid)
		}
	case exitEvent:
		if isMember && thread == pid {
			f.members[pid] = member{m.Watcher, true}
		}
	}
	return true
}

func (f *feed) admitGap() {
	for w := range f.watchers {
		w.isBehind.Store(true)
		w.tell(0)
	}
}

// catchUp is for when no event is waiting. It reports whether some may be by now.
func (f *feed) catchUp() bool {
	for _, pid := range f.gone {
		if f.members[pid].hasExited {
			delete(f.members, pid)
		}
	}
	if f.gone != nil {
		f.gone, f.sweepAt = nil, max(minSweep, 2*len(f.members))
	}
	if !f.isStale {
		return false
	}
	clear(f.members)
	for w := range f.watchers {
		f.enrol(w)
	}
	f.admitGap()
	f.isStale = false
	return true
}

func (f *feed) noteFork(parent *Watcher, child int) {
	if m, ok := f.members[child]; ok && m.hasExited { // its number has been given out again
		f.gone = slices.DeleteFunc(f.gone, func(pid int) bool { return pid == child })
	}
	if parent == nil {
		// A member's own fork may be news that was waiting when it was enrolled.
		if m, ok := f.members[child]; ok && (m.hasExited || !m.holds(child)) {
			delete(f.members, child)
		}
		return
	}
	if f.members[child] = (member{Watcher: parent}); len(f.members) < f.sweepAt {
		return
	}
	f.gone = f.gone[:0]
	for pid, m := range f.members {
		if m.hasExited && errors.Is(unix.Kill(pid, 0), unix.ESRCH) {
			f.gone = append(f.gone, pid)
		}
	}
	f.sweepAt = max(minSweep, 2*len(f.members))
}

func (f *feed) leave(w *Watcher) {
	shared.Lock()
	for i := 0; i < mostBacklog && f.receive(); {
		i++
	}
	for pid, m := range f.members {
		if m.Watcher == w {
			delete(f.members, pid)
		}
	}
	delete(f.watchers, w)
	isLast := len(f.watchers) == 0
	if isLast {
		f.ask(ignore)
		shared.feed = nil
	}
	shared.Unlock()
	if isLast {
		f.file.Close()
		f.reading.Wait()
	}
}
