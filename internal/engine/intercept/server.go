//go:build linux

package intercept

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// maxMounts bounds what a server remembers. The sentry cannot mount anything, so a sandbox has far fewer.
const maxMounts = 1 << 12

// A Config says what a server is to do.
type Config struct {
	// Limit is how many bytes the upper directories may hold together. Zero means any number.
	Limit int64
	// Rootless has it keep owners and hard links, and rename lower directories. Root's overlays do all that themselves,
	// and a server that is root must not, since it has rights that the sentry lacks.
	Rootless bool
}

// A Server answers the calls of one sandbox, one at a time.
type Server struct {
	Config
	// changes is the directory that holds the upper directories of all overlays, and changesDevice is its filesystem.
	changes       *os.File
	changesDevice uint64
	// failed gets the first reason for which the sandbox must end.
	failed chan error

	// mu guards the rest, and is held while a call is answered.
	mu sync.Mutex
	// mountTimes says when each overlay was mounted, by its device.
	mountTimes map[uint64]time.Time
	// mounts are by the kernel's numbers for them.
	mounts map[uint64]*mount
	usage  usage
	pace   pace
	// copies has the lower file that a copy with several names is of.
	copies map[upperFile]identity
	// parted has the copy of each lower file for which join has failed half way.
	parted        map[identity]*file
	linkIndexSize int
}

// A mount is one by which the sentry reaches an overlay.
type mount struct {
	// since is later than any change to a lower file, and no later than any to an upper one.
	since time.Time
	// top is held open, so the mount's number stays its own.
	top *file
	// links is nil until indexLinks has filled it.
	links map[identity][]string
}

// New returns a server for overlays whose upper directories are under changes.
// The process must be the first of a PID namespace, with that one's /proc, so that the sentry becomes its child.
func New(changes string, cfg Config) (*Server, error) {
	dir, err := os.Open(changes)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(dir.Fd()), &stat); err != nil {
		dir.Close()
		return nil, &os.PathError{Op: "stat", Path: changes, Err: err}
	}
	return &Server{
		Config: cfg, changes: dir, changesDevice: stat.Dev, failed: make(chan error, 1),
		mountTimes: map[uint64]time.Time{}, mounts: map[uint64]*mount{}, copies: map[upperFile]identity{},
		parted: map[identity]*file{},
	}, nil
}

// Add has the server look after the overlay that has just been mounted on dir.
func (s *Server) Add(dir string) error {
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return &os.PathError{Op: "stat", Path: dir, Err: err}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.mountTimes[stat.Dev] = time.Now()
	return nil
}

// noteMount remembers the mount that f is the top of, if that is of an overlay of the server's. Only an overlay's
// directories report its device, so other files are known by their mount. The sentry looks at the top first.
func (s *Server) noteMount(f *file) error {
	since, isOurs := s.mountTimes[identityOf(&f.stat).device]
	if !isOurs || f.stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 || s.mounts[f.stat.Mnt_id] != nil {
		return nil
	}
	if len(s.mounts) == maxMounts {
		return unix.ENFILE
	}
	fd, err := unix.FcntlInt(uintptr(f.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	awaitFileClock(since)
	m := &mount{since: since}
	m.top = &file{fd: fd, stat: f.stat, mount: m, theirs: -1}
	s.mounts[f.stat.Mnt_id] = m
	return nil
}

// awaitFileClock waits until a file that is changed would get a time after t. That clock lags by up to one tick.
func awaitFileClock(t time.Time) {
	const longestTick = 10 * time.Millisecond
	var now unix.Timespec
	for time.Since(t) < 2*longestTick {
		err := unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now)
		if err == nil && time.Unix(now.Unix()).After(t) {
			return
		}
		time.Sleep(time.Millisecond)
	}
}

// Attach intercepts the calls of the calling thread, and of all that it starts. The goroutine must be locked to the
// thread, and must end without unlocking it.
func (s *Server) Attach() error {
	listener, err := installFilter()
	if err != nil {
		return fmt.Errorf("intercept the runtime's system calls: %w", err)
	}
	go s.serve(listener)
	return nil
}

func (s *Server) serve(listener int) {
	defer unix.Close(listener)
	for {
		c, err := receive(listener)
		if err != nil {
			s.fail(fmt.Errorf("receive the runtime's system calls: %w", err))
		}
		if c == nil {
			return
		}
		s.mu.Lock()
		c.send(rules[c.number].answer(s, c))
		s.mu.Unlock()
	}
}

func (s *Server) fail(err error) {
	select {
	case s.failed <- err:
	default:
	}
}
