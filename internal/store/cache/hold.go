// Package cache keeps the cache directory within a size, without deleting anything that a sandbox or a snapshot
// needs.
//
// An entry is a file or directory in the cache that can be made again, such as an image layer or a kernel. To trim
// the cache is to delete the entries that were used longest ago. Two things protect an entry from a trim:
//
//   - A hold is a file that lists entries and names a witness, which is any other path. The hold lasts for as long as
//     the witness exists. So a hold needs no live process, and several state directories can share one cache.
//   - A use lock is a file lock that protects one entry for as long as a process lives. See [Use].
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
	// separator ends each field of a hold file. No path can contain it.
	separator = "\x00"
	// formatPrefix starts each addition to a hold file, in every version of the format.
	formatPrefix = "sandbox hold "
	format       = formatPrefix + "1"
)

// holdPath returns the path of the hold file of witness.
func holdPath(cacheDir, witness string) string {
	return filepath.Join(cacheDir, holdsDir, fmt.Sprintf("%.16x", sha256.Sum256([]byte(witness))))
}

// A lockMode is a way to take the cache's lock.
type lockMode func(lock *flock.Flock, ctx context.Context, retryDelay time.Duration) (bool, error)

var (
	// sharedLock is for protecting entries, which any number of processes may do at once.
	sharedLock lockMode = (*flock.Flock).TryRLockContext
	// exclusiveLock is for a trim, during which no entry may gain protection.
	exclusiveLock lockMode = (*flock.Flock).TryLockContext
)

// withLock runs work while it holds the cache's lock. Other processes wait meanwhile, so work must be short.
func withLock(ctx context.Context, cacheDir string, take lockMode, work func() error) error {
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

// Hold protects entries for as long as the sandbox's directory dirs.Work exists, and marks them as just used. Call
// Hold before checking whether the entries exist, or a trim could delete one in between.
func Hold(ctx context.Context, dirs provider.Dirs, entries ...string) error {
	return withLock(ctx, dirs.Cache, sharedLock, func() error {
		for _, entry := range entries {
			_ = os.Chtimes(entry, time.Time{}, time.Now()) // the entry may not exist yet
		}
		return extendHoldLocked(dirs.Cache, dirs.Work, entries)
	})
}

// extendHoldLocked appends entries to the hold file of witness. The caller holds the cache's lock.
func extendHoldLocked(cacheDir, witness string, entries []string) error {
	file, err := os.OpenFile(holdPath(cacheDir, witness), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(format + separator + witness + separator + strings.Join(entries, separator) + separator)
	return errors.Join(err, file.Close())
}

// Share protects every entry that the sandbox in dirs holds for as long as the path witness exists.
func Share(ctx context.Context, dirs provider.Dirs, witness string) error {
	_, entries, err := readHold(holdPath(dirs.Cache, dirs.Work))
	if len(entries) == 0 {
		return err
	}
	return withLock(ctx, dirs.Cache, sharedLock, func() error {
		return extendHoldLocked(dirs.Cache, witness, entries)
	})
}

// Drop ends the hold of the sandbox in dirs.
func Drop(dirs provider.Dirs) { os.Remove(holdPath(dirs.Cache, dirs.Work)) }

// readHold parses the hold file at the path hold. A file that does not exist has no entries.
func readHold(hold string) (witness string, entries []string, _ error) {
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
			return "", nil, fmt.Errorf("%w: %s has format %.40q, and this version reads %q; upgrade",
				errors.ErrUnsupported, hold, field, format)
		default:
			entries = append(entries, field)
		}
		previous = field
	}
	return witness, entries, err
}

// Held returns the set of entries that have a hold.
func Held(ctx context.Context, cacheDir string) (held map[string]bool, _ error) {
	err := withLock(ctx, cacheDir, exclusiveLock, func() (err error) {
		held, err = heldEntriesLocked(cacheDir)
		return err
	})
	return held, err
}

// heldEntriesLocked returns the set of entries that have a hold, and removes the holds whose witness is gone. The
// caller holds the cache's lock exclusively.
func heldEntriesLocked(cacheDir string) (map[string]bool, error) {
	holds, err := os.ReadDir(filepath.Join(cacheDir, holdsDir))
	all := map[string]bool{}
	for _, hold := range holds {
		path := filepath.Join(cacheDir, holdsDir, hold.Name())
		witness, entries, readErr := readHold(path)
		_, statErr := os.Lstat(witness)
		if readErr == nil && errors.Is(statErr, fs.ErrNotExist) {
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
