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
	// blockSize is the least that a log counts as, so that the total bounds their number too.
	blockSize = 4 << 10
	// exportGrace spares a log that has just been closed, whose owner may be about to export it.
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

// IsFull reports whether a log is too large for another run to go on with.
func (s keeper) IsFull(id string) bool {
	if s.maxTotal < 0 || !isID(id) {
		return false
	}
	info, err := os.Stat(s.path(id))
	return err == nil && info.Size() > s.maxTotal/runsInTotal
}

// A collection is one pass over a store and each of its Subs.
type collection struct {
	// keep holds the logs that paused sandboxes are to go on with.
	keep    map[string]bool
	deleted []string
	// unknown is about the first log of a later release, and errs holds every other failure.
	unknown error
	errs    []error
}

// A holding is the logs of one store, the least recently changed first.
type holding struct {
	store *Store
	logs  []Info
}

func spaceOf(log Info) int64 { return max(log.Size, blockSize) }

func (h holding) size() (total int64) {
	for _, log := range h.logs {
		total += spaceOf(log)
	}
	return total
}

// Collect deletes logs here and in each Sub: those that are past their retention, and then the oldest of each
// store that holds more than its share of [Options.MaxTotal]. It spares those that are open or among keep,
// and returns the ids of the deleted. A later release's are left, and give [errors.ErrUnsupported].
func (s keeper) Collect(ctx context.Context, keep map[string]bool) (deleted []string, _ error) {
	c := &collection{keep: keep}
	holdings := c.list(ctx, s)
	for i, h := range holdings {
		removeIfExpired := func(log Info) bool { return c.remove(ctx, h.store, log, s.retention) }
		holdings[i].logs = slices.DeleteFunc(h.logs, removeIfExpired)
	}
	if s.maxTotal >= 0 {
		share := fairShare(holdings, s.maxTotal)
		for _, h := range holdings {
			c.trim(ctx, h, share)
		}
	}
	return c.deleted, errors.Join(append(c.errs, c.unknown)...)
}

func (c *collection) list(ctx context.Context, s keeper) []holding {
	logs, err := s.List(ctx)
	c.errs = append(c.errs, err)
	holdings := []holding{{s.Store, logs}}
	subs, _ := fs.Glob(os.DirFS(s.dir), subKind+"-*") // the pattern is sound
	for _, name := range subs {
		if info, err := os.Stat(s.in(name).dir); err == nil && info.IsDir() {
			holdings = append(holdings, c.list(ctx, s.in(name))...)
		}
	}
	return holdings
}

// fairShare returns the most that each holding may keep, for all to fit in total. What a small one does not
// use is shared among the others, so one that holds less than an equal share never loses a log.
func fairShare(holdings []holding, total int64) int64 {
	var sizes []int64
	for _, h := range holdings {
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

// trim deletes a holding's oldest logs until it is within share.
func (c *collection) trim(ctx context.Context, h holding, share int64) {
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

// remove deletes a log that nothing needs and that has not changed for minAge, and reports whether it is gone.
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
