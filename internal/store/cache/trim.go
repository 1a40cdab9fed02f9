package cache

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// DefaultLimit is the bytes that a cache is trimmed to, unless its user says otherwise.
const DefaultLimit = 20 << 30

// A kind is a class of entries, whose paths in the cache match pattern.
type kind struct {
	pattern string
	// maxKept, if set, is how many entries are kept however much room there is. Each build of a program
	// makes another agent and kernel, and does not use the earlier ones again.
	maxKept int
	// maxIdle, if set, is how long an entry is kept since its last use. It is for those that hold a user's own files.
	maxIdle time.Duration
}

var kinds = []kind{
	{pattern: "images/layers/*"},
	{pattern: "images/disks/*"},
	{pattern: "images/origins/*/blobs/*/*"},
	{pattern: "images/refs/*"},
	{pattern: "images/proofs/*"},
	{pattern: "images/locks/*"},
	{pattern: "remote/*/*", maxIdle: 7 * 24 * time.Hour},
	{pattern: "wasm/*/*"},
	{pattern: "wasm-costs/*"},
	{pattern: "agents/*", maxKept: 4},
	{pattern: "kernels/*", maxKept: 4},
	{pattern: "probes/*", maxKept: 64},
}

// largeEntryDirs matches the directories whose modification times change when the cache gains a large entry.
var largeEntryDirs = []string{"images/layers", "images/disks", "remote/*", "wasm/*", "agents", "kernels"}

const (
	// minEntrySize is the size that an empty entry counts as, so that empty entries cannot pile up.
	minEntrySize = 4096

	// trimmedFile is written by each trim. Its contents say how long the trim took to measure the cache.
	trimmedFile = "trimmed"
	// cooldownFactor keeps the trims that [IsDue] asks for to a fiftieth of the time.
	cooldownFactor = 50
)

// An entry is a measured file or directory in the cache.
type entry struct {
	path string
	used time.Time
	size int64
	// isSurplus says that the entry's kind has maxKept entries that were used more recently, or that
	// the entry is past its maxIdle.
	isSurplus bool
}

// IsDue reports whether the cache has gained a large entry since the last trim, unless that trim was very recent.
func IsDue(cacheDir string) bool {
	var trimmed time.Time
	path := filepath.Join(cacheDir, trimmedFile)
	if info, err := os.Stat(path); err == nil {
		trimmed = info.ModTime()
	}
	text, _ := os.ReadFile(path)                // there may have been no trim yet
	took, _ := time.ParseDuration(string(text)) // took is then zero
	if time.Since(trimmed).Abs() < cooldownFactor*took {
		return false
	}
	for _, pattern := range largeEntryDirs {
		names, _ := fs.Glob(os.DirFS(cacheDir), pattern) // the patterns are valid
		for _, name := range names {
			if info, err := os.Stat(filepath.Join(cacheDir, name)); err == nil && info.ModTime().After(trimmed) {
				return true
			}
		}
	}
	return false
}

// Trim deletes the entries that were used longest ago, until the rest fit in limit bytes and in their kinds' counts,
// or are all protected. While a hold file has a later format, Trim deletes nothing.
func Trim(ctx context.Context, cacheDir string, limit int64) (freed int64, _ error) {
	began := time.Now()
	entries, total := measure(ctx, cacheDir)
	if ctx.Err() != nil {
		return 0, ctx.Err()
	}
	took := time.Since(began)
	slices.SortFunc(entries, func(a, b entry) int { return a.used.Compare(b.used) })
	// Entries are only renamed while the lock is held. The slow deletion comes when draft.In removes trash.
	err := InDraft(cacheDir, func(trash string) error {
		return withLock(ctx, cacheDir, exclusiveLock, func() (err error) {
			freed, err = evictLocked(cacheDir, trash, entries, total-limit)
			return err
		})
	})
	// If this write fails, the next trim only comes sooner.
	_ = hostfs.WriteFile(filepath.Join(cacheDir, trimmedFile), []byte(took.String()))
	return freed, errors.Join(err, ctx.Err())
}

// evictLocked moves unprotected entries to the directory trash: the surplus ones, and the first others until excess
// bytes are freed. The caller holds the cache's lock exclusively.
func evictLocked(cacheDir, trash string, entries []entry, excess int64) (freed int64, _ error) {
	held, err := heldEntriesLocked(cacheDir)
	if err != nil {
		return 0, err
	}
	useLocks := takenUseLocksLocked(cacheDir)
	for i, e := range entries {
		fits := freed >= excess && !e.isSurplus
		if fits || held[e.path] || useLocks[useLockPath(cacheDir, e.path)] {
			continue
		}
		if os.Rename(e.path, filepath.Join(trash, strconv.Itoa(i))) == nil {
			freed += e.size
			os.Remove(e.path + ".lock")
		}
	}
	return freed, nil
}

// measure returns the entries of every kind, and their total size.
func measure(ctx context.Context, cacheDir string) (all []entry, total int64) {
	for _, k := range kinds {
		entries := k.list(ctx, cacheDir)
		slices.SortFunc(entries, func(a, b entry) int { return b.used.Compare(a.used) })
		for i, e := range entries {
			e.isSurplus = k.maxKept > 0 && i >= k.maxKept || k.maxIdle > 0 && time.Since(e.used) > k.maxIdle
			all = append(all, e)
			total += e.size
		}
	}
	return all, total
}

// list returns the entries of kind k, without lock files and unfinished files.
func (k kind) list(ctx context.Context, cacheDir string) (entries []entry) {
	names, _ := fs.Glob(os.DirFS(cacheDir), k.pattern) // the patterns are valid
	for _, name := range names {
		isUnfinished := strings.HasSuffix(name, ".tmp") || strings.Contains(name, hostfs.DraftMark)
		if isUnfinished || strings.HasSuffix(name, ".lock") {
			continue
		}
		path := filepath.Join(cacheDir, name)
		info, err := os.Lstat(path)
		if err != nil {
			continue
		}
		e := entry{path: path, used: info.ModTime(), size: max(DiskUsage(ctx, path), minEntrySize)}
		if lock, err := os.Stat(useLockPath(cacheDir, path)); err == nil {
			e.used = lock.ModTime()
		}
		entries = append(entries, e)
	}
	return entries
}

// DiskUsage adds up the blocks of a file, or of a directory and all below it. What cannot be read is not counted.
func DiskUsage(ctx context.Context, path string) (size int64) {
	_ = filepath.Walk(path, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			size += fileops.Allocated(info)
		}
		return ctx.Err()
	})
	return size
}
