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

// subKind starts the name of a substore's directory.
const subKind = "in"

// A keeper has the methods that change a store. Only a manager needs them, so they are reached through a handle.
type keeper struct{ *Store }

// Sub returns the substore name: a store with the same options, in a subdirectory. Neither store sees the other's logs.
func (s keeper) Sub(name string) *Store { return s.in(catalog.FileName(subKind, name)).Store }

// in returns the substore in the subdirectory dir.
func (s keeper) in(dir string) keeper {
	sub := keeper{&Store{
		dir: filepath.Join(s.dir, dir), signer: s.signer,
		quota: s.quota, retention: s.retention, maxTotal: s.maxTotal, now: s.now,
	}}
	sub.inner = handle.New(sub)
	return sub
}

// Create starts a new log, which the caller must close.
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

// Resume opens a log for another run. If the last run was not closed, Resume drops an unfinished write, and records a
// [Crash]. It fails with [ErrTampered] for any other damage, and with [errors.ErrUnsupported] for a later release's
// log. In both cases the log is unchanged.
func (s keeper) Resume(ctx context.Context, id string) (*openLog, error) {
	return s.resume(ctx, id, false)
}

// Recover closes the log id if its writer has died. Export does that too, when it must.
func (s keeper) Recover(ctx context.Context, id string) error {
	if _, err := os.Stat(s.lockPath(id)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := s.recover(ctx, id); !errors.Is(err, ErrInUse) && !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}

// Remove deletes a log that is not open. For a later release's log it fails with [errors.ErrUnsupported].
func (s keeper) Remove(id string) error {
	if err := s.remove(id, func(fs.FileInfo) bool { return true }); err != nil {
		return err
	}
	return hostfs.SyncDir(s.dir)
}

// remove takes the lock of the log id, and deletes the log if isStillDue then agrees. Otherwise it returns [ErrInUse].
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
		return fmt.Errorf("%w: log %s", ErrNotFound, id)
	case err != nil:
		return err
	case !isStillDue(info):
		return fmt.Errorf("%w: log %s", ErrInUse, id)
	}
	return os.Remove(s.path(id))
}

// checkVersion fails if a later release wrote the log id. It succeeds if there is no such log.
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
	if err != nil {
		return fmt.Errorf("log %s: %w", id, err)
	}
	if _, err := versionOf(start); err != nil {
		return fmt.Errorf("log %s: %w", id, err)
	}
	return nil
}
