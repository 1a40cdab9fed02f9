//go:build linux

package intercept

import (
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
	// Rootless has the server keep owners and hard links, and rename lower directories. Root's overlays do all that
	// themselves, and a server that is root must not, since it has rights that the sentry lacks.
	Rootless bool
}

// A Server answers the system calls of one sandbox, one at a time.
type Server struct {
	// mu guards the handler. It is held while a call is answered.
	mu sync.Mutex
	handler
}

// A handler has the state of a Server, and the methods that answer calls. Its methods need the Server's lock, except
// for fail and hostFree, which use only fields that never change.
type handler struct {
	Config
	// changes is the directory that holds the upper directories of all overlays, and changesDevice is its filesystem.
	changes       *os.File
	changesDevice uint64
	// failed gets the first reason for which the sandbox must end.
	failed chan error
	// sleepUnlocked waits, and releases the Server's lock meanwhile.
	sleepUnlocked func(time.Duration)

	// mountTimes says when each overlay was mounted, by its device.
	mountTimes map[uint64]time.Time
	// mounts has the sentry's mounts of those overlays, by the kernel's mount id.
	mounts map[uint64]*mount
	// binds is nil unless AddBind has been called.
	binds     *bindOwners
	usage     usage
	rateLimit rateLimit
	// copies maps the copy of a file with several names to the lower file that it was copied from.
	copies map[upperFile]identity
	// split has the copy of each lower file for which joinNames has failed half way, so that only some names lead to it.
	split map[identity]*file
	// linkIndexSize is about how many bytes the links of all mounts take.
	linkIndexSize int
}

// A mount is a mount through which the sentry reaches one of the server's overlays.
type mount struct {
	// mountedAt is later than any change to a lower file, and no later than any to an upper one.
	mountedAt time.Time
	// top is held open, so the mount's id cannot pass to another mount.
	top *file
	// links has the names of each lower file that has several. It is nil until indexLinks has filled it.
	links map[identity][]string
}

// New returns a Server for overlays whose upper directories are under changes. This process must be the first of a PID
// namespace, and have that namespace's /proc, so that the sentry becomes its child.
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
	s := new(Server)
	s.handler = handler{
		Config: cfg, changes: dir, changesDevice: stat.Dev, failed: make(chan error, 1), sleepUnlocked: s.sleepLocked,
		mountTimes: map[uint64]time.Time{}, mounts: map[uint64]*mount{},
		copies: map[upperFile]identity{}, split: map[identity]*file{},
	}
	return s, nil
}

// sleepLocked is called with s.mu held, and releases it for the duration d.
func (s *Server) sleepLocked(d time.Duration) {
	s.mu.Unlock()
	defer s.mu.Lock()
	time.Sleep(d)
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
func (h *handler) noteMount(f *file) error {
	mountedAt, isOurs := h.mountTimes[identityOf(&f.stat).device]
	if !isOurs || f.stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 || h.mounts[f.stat.Mnt_id] != nil {
		return nil
	}
	if len(h.mounts) == maxMounts {
		return unix.ENFILE
	}
	fd, err := unix.FcntlInt(uintptr(f.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	awaitFileClock(mountedAt)
	m := &mount{mountedAt: mountedAt}
	m.top = &file{fd: fd, stat: f.stat, mount: m, callerFD: -1}
	h.mounts[f.stat.Mnt_id] = m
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

// answer sends the reply to a call that the guard, if there is one, has let pass.
func (s *Server) answer(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if rule, ok := rules[c.number]; ok {
		c.send(rule.answer(&s.handler, c))
	} else {
		c.send(proceed)
	}
}

// fail asks for the sandbox to be ended because of err, unless an earlier failure already has.
func (h *handler) fail(err error) {
	select {
	case h.failed <- err:
	default:
	}
}
