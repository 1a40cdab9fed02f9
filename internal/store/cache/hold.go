// Package cache keeps the cache directory to a size, without taking anything that
// a sandbox or a snapshot needs.
//
// A hold is a file that names its format, a witness and some entries. It lasts for
// as long as the witness exists, so it needs no live process, and several state
// directories can share one cache.
package cache

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/provider"
)

const (
	holdsDir = "holds"
	// separator cannot be in a path.
	separator = "\x00"
	// Each addition to a hold begins with its format, in every version.
	formatPrefix = "sandbox hold "
	format       = formatPrefix + "1"
)

func holdOf(cacheDir, witness string) string {
	return filepath.Join(cacheDir, holdsDir, fmt.Sprintf("%.16x", sha256.Sum256([]byte(witness))))
}

// locked runs short work, either beside other holders or alone.
func locked(ctx context.Context, cacheDir string, take func(*flock.Flock, context.Context, time.Duration) (bool, error), work func() error) error {
	if err := os.MkdirAll(filepath.Join(cacheDir, holdsDir), 0o700); err != nil {
		return err
	}
	lock := flock.New(filepath.Join(cacheDir, holdsDir+".lock"))
	if _, err := take(lock, ctx, time.Millisecond); err != nil {
		return err
	}
	defer lock.Close()
	return work()
}

// Hold keeps entries for a sandbox. It comes before the look at whether they exist.
func Hold(ctx context.Context, dirs provider.Dirs, entries ...string) error {
	return locked(ctx, dirs.Cache, (*flock.Flock).TryRLockContext, func() error {
		for _, entry := range entries {
			_ = os.Chtimes(entry, time.Time{}, time.Now()) // it may be yet to come
		}
		return extend(dirs.Cache, dirs.Work, entries)
	})
}

func extend(cacheDir, witness string, entries []string) error {
	file, err := os.OpenFile(holdOf(cacheDir, witness), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(format + separator + witness + separator + strings.Join(entries, separator) + separator)
	return errors.Join(err, file.Close())
}

// Share keeps all that a sandbox holds for as long as another file exists.
func Share(ctx context.Context, dirs provider.Dirs, witness string) error {
	_, entries, err := read(holdOf(dirs.Cache, dirs.Work))
	if len(entries) == 0 {
		return err
	}
	return locked(ctx, dirs.Cache, (*flock.Flock).TryRLockContext, func() error { return extend(dirs.Cache, witness, entries) })
}

// Drop ends a sandbox's hold.
func Drop(dirs provider.Dirs) { os.Remove(holdOf(dirs.Cache, dirs.Work)) }

func read(hold string) (witness string, entries []string, _ error) {
	data, err := os.ReadFile(hold)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	previous := ""
	for field := range strings.SplitSeq(string(data), separator) {
		switch {
		case previous == format:
			witness = field
		case field == "", field == format:
		case strings.HasPrefix(field, formatPrefix):
			return "", nil, fmt.Errorf("%w: %s has format %.40q, and this version reads %q; upgrade", errors.ErrUnsupported, hold, field, format)
		default:
			entries = append(entries, field)
		}
		previous = field
	}
	return witness, entries, err
}

// held lists the entries that are, and removes the holds that have lapsed.
func held(cacheDir string) (map[string]bool, error) {
	holds, err := os.ReadDir(filepath.Join(cacheDir, holdsDir))
	all := map[string]bool{}
	for _, hold := range holds {
		path := filepath.Join(cacheDir, holdsDir, hold.Name())
		witness, entries, readErr := read(path)
		if _, absent := os.Lstat(witness); readErr == nil && errors.Is(absent, fs.ErrNotExist) {
			os.Remove(path)
			continue
		}
		for _, entry := range entries {
			all[entry] = true
		}
		err = errors.Join(err, readErr)
	}
	return all, err
}
