//go:build linux

package bindwatch

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// events are those that mean that a file has changed.
const events = unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE

// shared is the process's one inotify instance. A user has only 128, and the host's other programs need theirs.
var shared struct {
	sync.Mutex
	inotify *inotify // nil while there are no users
	users   int
}

// maxWatches is a quarter of the watches that the kernel allows a user, so that the rest stay for its other programs.
var maxWatches = sync.OnceValue(func() int {
	limit := 8192 // Linux's lowest default
	text, _ := os.ReadFile("/proc/sys/fs/inotify/max_user_watches")
	_, _ = fmt.Sscan(string(text), &limit)
	return limit / 4
})

// An inotify passes the kernel's events on to the watches that want them.
type inotify struct {
	fd   int
	file *os.File
	done chan struct{}

	// mu guards places, which has the users of each watch descriptor. Two watches of one directory share a descriptor.
	mu     sync.Mutex
	places map[int32][]place
}

// A place is a directory of a watch.
type place struct {
	watch *watch
	dir   string
}

// acquire returns the shared instance. The caller must call release.
func acquire() (*inotify, error) {
	shared.Lock()
	defer shared.Unlock()
	if shared.users == 0 {
		fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
		if err != nil {
			return nil, os.NewSyscallError("inotify_init1", err)
		}
		file := os.NewFile(uintptr(fd), "inotify")
		shared.inotify = &inotify{fd: fd, file: file, done: make(chan struct{}), places: map[int32][]place{}}
		go shared.inotify.read()
	}
	shared.users++
	return shared.inotify, nil
}

func release() {
	shared.Lock()
	defer shared.Unlock()
	shared.users--
	if shared.users == 0 {
		shared.inotify.file.Close()
		<-shared.inotify.done
		shared.inotify = nil
	}
}

// pathOf returns a path that leads to an open file, whatever has become of its name.
func pathOf(file *os.File) string { return fmt.Sprint("/proc/self/fd/", file.Fd()) }

func (in *inotify) add(file *os.File, at place) (int32, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.places) >= maxWatches() {
		return 0, unix.ENOSPC
	}
	added, err := unix.InotifyAddWatch(in.fd, pathOf(file), events)
	if err != nil {
		return 0, err
	}
	descriptor := int32(added)
	in.places[descriptor] = append(in.places[descriptor], at)
	return descriptor, nil
}

func (in *inotify) remove(descriptor int32, at place) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.places[descriptor] = slices.DeleteFunc(in.places[descriptor], func(p place) bool { return p == at })
	if len(in.places[descriptor]) == 0 {
		delete(in.places, descriptor)
		_, _ = unix.InotifyRmWatch(in.fd, uint32(descriptor)) // the kernel drops the watch of a directory that is deleted
	}
}

// read dispatches events until the instance is closed.
func (in *inotify) read() {
	defer close(in.done)
	buf := make([]byte, 64<<10)
	for {
		n, err := in.file.Read(buf)
		if err != nil {
			return
		}
		for rest := buf[:n]; len(rest) > 0; {
			var event unix.InotifyEvent
			size, _ := binary.Decode(rest, binary.NativeEndian, &event) // the kernel gives only whole events
			name, _, _ := bytes.Cut(rest[size:size+int(event.Len)], []byte{0})
			in.dispatch(event, string(name))
			rest = rest[size+int(event.Len):]
		}
	}
}

func (in *inotify) dispatch(event unix.InotifyEvent, name string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if event.Mask&events != 0 {
		for _, at := range in.places[event.Wd] {
			at.watch.note(path.Join(at.dir, name), event.Mask)
		}
	}
	if event.Mask&unix.IN_Q_OVERFLOW == 0 {
		return
	}
	for _, places := range in.places {
		for _, at := range places {
			at.watch.note(".", event.Mask)
		}
	}
}
