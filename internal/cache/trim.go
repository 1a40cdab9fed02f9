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

	"github.com/sandbox/sandbox/internal/draft"
	"github.com/sandbox/sandbox/internal/fileops"
	"github.com/sandbox/sandbox/internal/hostfs"
)

// kinds match the entries that can be made again. Agents and kernels are not among
// them, since an engine keeps their paths for as long as it runs, without a hold.
var kinds = []string{
	"images/layers/*", "images/disks/*", "images/origins/*/blobs/*/*", "images/refs/*", "images/proofs/*", "images/locks/*", "wasm/*/*",
}

// leastSize is what an empty entry counts as, so that those cannot pile up.
const leastSize = 4096

type entry struct {
	path string
	used time.Time
	size int64
}

// Trim deletes the entries that were used longest ago, until the rest fit in limit
// bytes or are all held. While there is a hold of a later version, it deletes none.
func Trim(ctx context.Context, cacheDir string, limit int64) (freed int64, _ error) {
	entries, total := measure(ctx, cacheDir)
	slices.SortFunc(entries, func(a, b entry) int { return a.used.Compare(b.used) })
	// An entry is moved away in one step, and deleted once others can go on.
	err := draft.In(cacheDir, func(trash string) error {
		return locked(ctx, cacheDir, (*flock.Flock).TryLockContext, func() error {
			spared, err := held(cacheDir)
			if err != nil {
				return err
			}
			for i, e := range entries {
				if total-freed > limit && !spared[e.path] && os.Rename(e.path, filepath.Join(trash, strconv.Itoa(i))) == nil {
					freed += e.size
					os.Remove(e.path + ".lock")
				}
			}
			return nil
		})
	})
	return freed, errors.Join(err, ctx.Err())
}

func measure(ctx context.Context, cacheDir string) (entries []entry, total int64) {
	for _, kind := range kinds {
		names, _ := fs.Glob(os.DirFS(cacheDir), kind) // the patterns are valid
		for _, name := range names {
			e := entry{path: filepath.Join(cacheDir, name)}
			info, err := os.Lstat(e.path)
			if err != nil || strings.HasSuffix(name, ".lock") || strings.HasSuffix(name, ".tmp") || strings.Contains(name, hostfs.DraftMark) {
				continue
			}
			_ = filepath.Walk(e.path, func(_ string, info fs.FileInfo, err error) error { // what cannot be read is not counted
				if err == nil {
					e.size += fileops.Allocated(info)
				}
				return ctx.Err()
			})
			e.used, e.size = info.ModTime(), max(e.size, leastSize)
			entries, total = append(entries, e), total+e.size
		}
	}
	return entries, total
}
