package audit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const subKind = "in"

// A keeper is the side of a store that changes it. Only the manager needs that, so it is behind a handle.
type keeper struct{ *Store }

// Sub returns a store with the same options in a directory of this one. Neither sees the other's logs.
func (s keeper) Sub(name string) *Store { return s.in(catalog.FileName(subKind, name)).Store }

func (s keeper) in(dir string) keeper {
	sub := keeper{&Store{dir: filepath.Join(s.dir, dir), signer: s.signer, quota: s.quota, retention: s.retention, now: s.now}}
	sub.maxTotal = s.maxTotal
	sub.inner = handle.New(sub)
	return sub
}

// Create starts a log, which must be closed.
func (s keeper) Create(id string) (*openLog, error) {
	lock, err := s.lock(id)
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(s.path(id), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		hostfs.RemoveLock(lock)
		return nil, err
	}
	return s.newLog(writer{file: file, signer: s.signer, at: startOf(id), newName: s.path(id)}, lock), nil
}

// Resume opens a log for another run. If the last one was not closed, it drops a
// write that was not finished, and records a [Crash]. Any other damage that it
// meets is [ErrTampered], and a later release's log is [errors.ErrUnsupported]. Both are left as they are.
func (s keeper) Resume(ctx context.Context, id string) (*openLog, error) {
	return s.resume(ctx, id, false)
}

// Recover closes a log if its writer has died. Export does that too, when it must.
func (s keeper) Recover(ctx context.Context, id string) error {
	if _, err := os.Stat(s.lockPath(id)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := s.recover(ctx, id); !errors.Is(err, ErrInUse) && !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}

// Remove deletes a log that is not open. A later release's is left, and gives [errors.ErrUnsupported].
func (s keeper) Remove(id string) error {
	if err := s.remove(id, func(fs.FileInfo) bool { return true }); err != nil {
		return err
	}
	return hostfs.SyncDir(s.dir)
}

// remove deletes a log under its lock, if isStillDue agrees then. Otherwise it gives [ErrInUse].
func (s *Store) remove(id string, isStillDue func(fs.FileInfo) bool) error {
	if err := checkID(id); err != nil {
		return err
	}
	if err := s.checkVersion(id); err != nil {
		return err
	}
	lock, err := s.lock(id)
	if err != nil {
		return err
	}
	defer hostfs.RemoveLock(lock)
	info, err := os.Stat(s.path(id))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("log %s %w", id, ErrNotFound)
	case err != nil:
		return err
	case !isStillDue(info):
		return fmt.Errorf("log %s is %w", id, ErrInUse)
	}
	return os.Remove(s.path(id))
}

func (s *Store) checkVersion(id string) error {
	file, err := os.Open(s.path(id))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer file.Close()
	start, err := io.ReadAll(io.LimitReader(file, maxHeaderStart))
	if err == nil {
		_, err = versionOf(start)
	}
	if err != nil {
		return fmt.Errorf("log %s: %w", id, err)
	}
	return nil
}
