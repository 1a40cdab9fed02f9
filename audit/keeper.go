package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/hostfs"
)

const subKind = "in"

// A keeper is the side of a store that changes it. Only the manager needs that, so it is behind a handle.
type keeper struct{ *Store }

// Sub returns a store with the same options in a directory of this one. Neither sees the other's logs.
func (s keeper) Sub(name string) *Store { return s.in(catalog.FileName(subKind, name)).Store }

func (s keeper) in(dir string) keeper {
	sub := keeper{&Store{dir: filepath.Join(s.dir, dir), signer: s.signer, quota: s.quota, retention: s.retention, now: s.now}}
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

// Collect deletes the logs that are past their retention, here and in each Sub,
// unless they are open or among keep. It returns their ids. A later release's are left, and give [errors.ErrUnsupported].
func (s keeper) Collect(ctx context.Context, keep map[string]bool) (deleted []string, _ error) {
	isExpired := func(changed time.Time) bool { return s.now().Sub(changed) > s.retention }
	all, err := s.List(ctx)
	var unknown error
	for _, info := range all {
		if keep[info.ID] || !isExpired(info.Changed) || ctx.Err() != nil {
			continue
		}
		if versionErr := s.checkVersion(info.ID); versionErr != nil {
			unknown = cmp.Or(unknown, versionErr)
			continue
		}
		lock, lockErr := s.lock(info.ID)
		if lockErr != nil {
			continue
		}
		if now, statErr := os.Stat(s.path(info.ID)); statErr == nil && isExpired(now.ModTime()) {
			removeErr := os.Remove(s.path(info.ID))
			if err = errors.Join(err, removeErr); removeErr == nil {
				deleted = append(deleted, info.ID)
			}
		}
		hostfs.RemoveLock(lock)
	}
	subs, _ := fs.Glob(os.DirFS(s.dir), subKind+"-*") // the pattern is sound
	for _, dir := range slices.DeleteFunc(subs, func(name string) bool { return strings.HasSuffix(name, logSuffix) }) {
		more, subErr := s.in(dir).Collect(ctx, keep)
		deleted, err = append(deleted, more...), errors.Join(err, subErr)
	}
	return deleted, errors.Join(err, unknown)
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
