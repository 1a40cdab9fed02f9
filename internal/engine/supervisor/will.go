//go:build linux

package supervisor

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// Files in a plan's Work.
const (
	// WillFile holds the whole output of a will.
	WillFile = "will"
	// PartSuffix is on its name until then.
	PartSuffix = ".part"
	// runningFile is locked for as long as the supervisor lives.
	runningFile = "running"
)

// LongestWill bounds [Will.Time].
const LongestWill = time.Minute

// A Will is how a guest's files are kept when its host has gone, or has stopped it.
type Will struct {
	// Mark is a file on the host. Nothing is kept unless it exists.
	Mark string
	// Time is how long the guest has to write out its files and end.
	Time time.Duration
	// Halt and Dump, if set, take the place of that wait. Dump's output is kept as [WillFile].
	Halt, Dump []string
}

func (w Will) applies() bool {
	_, err := os.Stat(w.Mark)
	return err == nil
}

// announce holds its lock until the process ends.
func (s *stage) announce() error {
	if s.Work == "" {
		return nil
	}
	fd, err := unix.Open(filepath.Join(s.Work, runningFile), unix.O_CREAT|unix.O_RDONLY|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	return unix.Flock(fd, unix.LOCK_EX)
}

// Reclaim waits until the supervisor that used workDir has ended, and removes its
// cgroups. Mounts, loop devices and processes end with it.
func Reclaim(ctx context.Context, workDir string) error {
	running := flock.New(filepath.Join(workDir, runningFile), flock.SetFlag(os.O_RDONLY))
	defer running.Close()
	if _, err := running.TryLockContext(ctx, 5*time.Millisecond); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return cgroup.Reclaim(ctx, workDir)
}

// carryOutWill may be cut short by the end of the guest.
func (s *stage) carryOutWill() {
	if !s.Will.applies() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), min(s.Will.Time, LongestWill))
	defer cancel()
	if s.Will.Dump != nil {
		go func() {
			defer cancel()
			_ = s.dump(ctx) // the file's absence says so
		}()
	}
	<-ctx.Done()
}

func (s *stage) dump(ctx context.Context) error {
	s.busy.Lock()
	defer s.busy.Unlock()
	if err := s.runBeside(ctx, s.Will.Halt, os.Stdout); err != nil {
		return err
	}
	file, err := os.OpenFile(filepath.Join(s.Work, WillFile+PartSuffix), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	copied := make(chan error, 1)
	go func() {
		defer r.Close()
		copied <- (&tree.Copier{FindHoles: true}).Copy(sparseFile{file}, r)
	}()
	if err := errors.Join(s.runBeside(ctx, s.Will.Dump, w), w.Close(), <-copied); err != nil {
		return err
	}
	if err := file.Sync(); err != nil {
		return err
	}
	return os.Rename(file.Name(), filepath.Join(s.Work, WillFile))
}

type sparseFile struct{ *os.File }

func (sparseFile) Entry(provider.Entry) error { return errors.ErrUnsupported }

func (f sparseFile) Data(p []byte) error {
	_, err := f.Write(p)
	return err
}

func (f sparseFile) Hole(size int64) error {
	end, err := f.Seek(size, io.SeekCurrent)
	if err != nil {
		return err
	}
	return f.Truncate(end)
}
