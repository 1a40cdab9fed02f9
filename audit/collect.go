package audit

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"math"
	"os"
	"slices"
	"time"
)

const (
	defaultMaxTotal = 1 << 30
	// runsInTotal is how many logs of the greatest size the total has room for.
	runsInTotal = 4
	// blockSize is the least size that a log counts as, so that the total bounds the number of logs too.
	blockSize = 4 << 10
	// exportGrace is how long a closed log is safe from a trim, since its owner may be about to export it.
	exportGrace = time.Minute
)

// maxTotal returns MaxTotal or its default, and a negative number for no bound.
func (o Options) maxTotal(quota int64) int64 {
	switch {
	case o.MaxTotal != 0:
		return o.MaxTotal
	case o.Retention != 0, quota > math.MaxInt64/runsInTotal:
		return -1
	}
	return max(defaultMaxTotal, runsInTotal*quota)
}

// IsFull reports whether the log id is too large for another run to continue it.
func (s keeper) IsFull(id string) bool {
	if s.maxTotal < 0 || !isID(id) {
		return false
	}
	info, err := os.Stat(s.path(id))
	return err == nil && info.Size() > s.maxTotal/runsInTotal
}

// A collection is one pass that deletes logs from a store and from each of its substores.
type collection struct {
	// keep holds the logs that paused sandboxes will continue.
	keep    map[string]bool
	deleted []string
	// unknown is the error for the first log of a later release, and errs holds every other failure.
	unknown error
	errs    []error
}

// A listing is the logs of one store, the least recently changed first.
type listing struct {
	store *Store
	logs  []Info
}

// spaceOf returns the bytes that log counts towards the total.
func spaceOf(log Info) int64 { return max(log.Size, blockSize) }

func (h listing) size() (total int64) {
	for _, log := range h.logs {
		total += spaceOf(log)
	}
	return total
}

// Collect deletes logs from this store and each substore: first those past their retention, and then the oldest of each
// store that holds more than its share of [Options.MaxTotal]. It returns the ids of the deleted logs. Logs that are
// open or in keep stay. So do the logs of a later release, for which the error matches [errors.ErrUnsupported].
func (s keeper) Collect(ctx context.Context, keep map[string]bool) (deleted []string, _ error) {
	c := &collection{keep: keep}
	listings := c.list(ctx, s)
	for i, h := range listings {
		removeIfExpired := func(log Info) bool { return c.remove(ctx, h.store, log, s.retention) }
		listings[i].logs = slices.DeleteFunc(h.logs, removeIfExpired)
	}
	if s.maxTotal >= 0 {
		share := fairShare(listings, s.maxTotal)
		for _, h := range listings {
			c.trim(ctx, h, share)
		}
	}
	return c.deleted, errors.Join(append(c.errs, c.unknown)...)
}

// list returns the listings of s and of its substores.
func (c *collection) list(ctx context.Context, s keeper) []listing {
	logs, err := s.List(ctx)
	c.errs = append(c.errs, err)
	listings := []listing{{s.Store, logs}}
	subs, _ := fs.Glob(os.DirFS(s.dir), subKind+"-*") // the pattern is valid
	for _, name := range subs {
		if info, err := os.Stat(s.in(name).dir); err == nil && info.IsDir() {
			listings = append(listings, c.list(ctx, s.in(name))...)
		}
	}
	return listings
}

// fairShare returns the most bytes that each store may keep, for all to fit in total. The room that a small store does
// not use is shared among the others, so a store that holds less than an equal share never loses a log.
func fairShare(listings []listing, total int64) int64 {
	var sizes []int64
	for _, h := range listings {
		sizes = append(sizes, h.size())
	}
	slices.Sort(sizes)
	for i, size := range sizes {
		share := total / int64(len(sizes)-i)
		if size > share {
			return share
		}
		total -= size
	}
	return math.MaxInt64
}

// trim deletes the oldest logs in h until the rest fit in share.
func (c *collection) trim(ctx context.Context, h listing, share int64) {
	size := h.size()
	for _, log := range h.logs {
		if size <= share {
			return
		}
		if c.remove(ctx, h.store, log, exportGrace) {
			size -= spaceOf(log)
		}
	}
}

// remove deletes log if nothing needs it and it has not changed for minAge. It reports whether the log is gone.
func (c *collection) remove(ctx context.Context, s *Store, log Info, minAge time.Duration) bool {
	isOld := func(changed time.Time) bool { return s.now().Sub(changed) > minAge }
	if c.keep[log.ID] || !isOld(log.Changed) || ctx.Err() != nil {
		return false
	}
	err := s.remove(log.ID, func(now fs.FileInfo) bool { return isOld(now.ModTime()) })
	switch {
	case err == nil:
		c.deleted = append(c.deleted, log.ID)
		return true
	case errors.Is(err, ErrNotFound):
		return true
	case errors.Is(err, errors.ErrUnsupported):
		c.unknown = cmp.Or(c.unknown, err)
	case !errors.Is(err, ErrInUse):
		c.errs = append(c.errs, err)
	}
	return false
}
