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

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A kind is a sort of entry that can be made again.
type kind struct {
	pattern string
	// most, if set, is how many are kept however much room there is. Each build of a program
	// makes another agent and kernel, and does not use the earlier ones again.
	most int
}

var kinds = []kind{
	{pattern: "images/layers/*"}, {pattern: "images/disks/*"}, {pattern: "images/origins/*/blobs/*/*"},
	{pattern: "images/refs/*"}, {pattern: "images/proofs/*"}, {pattern: "images/locks/*"}, {pattern: "wasm/*/*"},
	{pattern: "wasm-costs/*"},
	{pattern: "agents/*", most: 4}, {pattern: "kernels/*", most: 4}, {pattern: "probes/*", most: 64},
}

// growing matches the directories whose times change when the cache gains something large.
var growing = []string{"images/layers", "images/disks", "wasm/*", "agents", "kernels"}

const (
	// leastSize is what an empty entry counts as, so that those cannot pile up.
	leastSize = 4096

	// trimmedFile has the time of the last trim, and holds how long that took to measure the cache.
	trimmedFile = "trimmed"
	// restFactor keeps the trims that [IsDue] asks for to a fiftieth of the time.
	restFactor = 50
)

type entry struct {
	path string
	used time.Time
	size int64
	// isSurplus says that its kind has enough newer ones.
	isSurplus bool
}

// IsDue reports whether the cache has gained an entry since the last trim, unless that was only just now.
func IsDue(cacheDir string) bool {
	var trimmed time.Time
	path := filepath.Join(cacheDir, trimmedFile)
	if info, err := os.Stat(path); err == nil {
		trimmed = info.ModTime()
	}
	text, _ := os.ReadFile(path)                // there may be none
	took, _ := time.ParseDuration(string(text)) // it is then zero
	if time.Since(trimmed).Abs() < restFactor*took {
		return false
	}
	for _, pattern := range growing {
		names, _ := fs.Glob(os.DirFS(cacheDir), pattern) // the patterns are valid
		for _, name := range names {
			if info, err := os.Stat(filepath.Join(cacheDir, name)); err == nil && info.ModTime().After(trimmed) {
				return true
			}
		}
	}
	return false
}

// Trim deletes the entries that were used longest ago, until the rest fit in limit bytes and in
// their kinds' counts, or are all held or in use. While there is a hold of a later version, it deletes none.
func Trim(ctx context.Context, cacheDir string, limit int64) (freed int64, _ error) {
	began := time.Now()
	entries, total := measure(ctx, cacheDir)
	if ctx.Err() != nil {
		return 0, ctx.Err()
	}
	took := time.Since(began)
	slices.SortFunc(entries, func(a, b entry) int { return a.used.Compare(b.used) })
	// An entry is moved away in one step, and deleted once others can go on.
	err := draft.In(cacheDir, func(trash string) error {
		return locked(ctx, cacheDir, (*flock.Flock).TryLockContext, func() error {
			spared, err := held(cacheDir)
			if err != nil {
				return err
			}
			locks := used(cacheDir)
			for i, e := range entries {
				isWanted := total-freed <= limit && !e.isSurplus
				if isWanted || spared[e.path] || locks[useLockOf(cacheDir, e.path)] {
					continue
				}
				if os.Rename(e.path, filepath.Join(trash, strconv.Itoa(i))) == nil {
					freed += e.size
					os.Remove(e.path + ".lock")
				}
			}
			return nil
		})
	})
	_ = hostfs.WriteFile(filepath.Join(cacheDir, trimmedFile), []byte(took.String())) // or the next trim comes sooner
	return freed, errors.Join(err, ctx.Err())
}

func measure(ctx context.Context, cacheDir string) (all []entry, total int64) {
	for _, k := range kinds {
		entries := k.list(ctx, cacheDir)
		slices.SortFunc(entries, func(a, b entry) int { return b.used.Compare(a.used) })
		for i, e := range entries {
			e.isSurplus = k.most > 0 && i >= k.most
			all = append(all, e)
			total += e.size
		}
	}
	return all, total
}

func (k kind) list(ctx context.Context, cacheDir string) (entries []entry) {
	names, _ := fs.Glob(os.DirFS(cacheDir), k.pattern) // the patterns are valid
	for _, name := range names {
		if strings.HasSuffix(name, ".lock") || strings.HasSuffix(name, ".tmp") || strings.Contains(name, hostfs.DraftMark) {
			continue
		}
		path := filepath.Join(cacheDir, name)
		info, err := os.Lstat(path)
		if err != nil {
			continue
		}
		e := entry{path: path, used: info.ModTime(), size: max(DiskUsage(ctx, path), leastSize)}
		if lock, err := os.Stat(useLockOf(cacheDir, path)); err == nil {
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
