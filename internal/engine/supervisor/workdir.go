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
	"github.com/sandbox/sandbox/internal/sys/localsock"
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

// isRunning reports whether a supervisor has locked workDir.
func isRunning(workDir string) bool {
	running := flock.New(filepath.Join(workDir, runningFile), flock.SetFlag(os.O_RDONLY))
	defer running.Close()
	isFree, err := running.TryRLock()
	return !isFree && err == nil
}

// Reclaim ends the supervisor that used workDir if that is waiting for an adopter, waits until it has ended, and
// removes its cgroups. Mounts, loop devices and processes end with it.
func Reclaim(ctx context.Context, workDir string) error {
	withdrawTerms(workDir)
	if conn, err := localsock.Dial(ctx, filepath.Join(workDir, adoptionSocket)); err == nil {
		conn.Close() // a connection has the supervisor look for its terms again
	}
	running := flock.New(filepath.Join(workDir, runningFile), flock.SetFlag(os.O_RDONLY))
	defer running.Close()
	if _, err := running.TryLockContext(ctx, 5*time.Millisecond); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return cgroup.Reclaim(ctx, workDir)
}
