//go:build linux

package supervisor

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
)

// runningFile, in a plan's Work, is locked for as long as the supervisor lives.
const runningFile = "running"

// lockWorkDir locks runningFile, so that [Reclaim] can wait for this process. The lock is held until the process ends.
func (s *supervisor) lockWorkDir() error {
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
