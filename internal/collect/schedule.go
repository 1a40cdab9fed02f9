package collect

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/snapshot"
)

// A manager collects all of the state directory at each Options.Interval, and in between whatever
// has grown. Both are checked as the manager closes too, since a process may live for less than a second.

const (
	// checkInterval is how often dead owners are looked for, and a collection is considered.
	checkInterval = time.Minute
	// settleTime lets the save that changed a store finish, and delete the one before it.
	settleTime = 250 * time.Millisecond
	// These bound the wait for saves and reads in progress, in the background and in AtClose.
	maxWaitInBackground = time.Minute
	maxWaitAtClose      = 2 * time.Second
)

func (c *Collector) isAutomatic() bool { return c.opts.Interval > 0 }

// NoteChange says that a namespace's store may have become due for a collection.
func (c *Collector) NoteChange(n *persist.Namespace) {
	c.mu.Lock()
	c.changed[n] = true
	c.mu.Unlock()
	c.wake()
}

func (c *Collector) wake() {
	select {
	case c.wanted <- struct{}{}:
	default:
	}
}

// Run recovers and collects in the background until ctx ends, and then waits for the work in progress.
func (c *Collector) Run(ctx context.Context) {
	var work sync.WaitGroup
	defer work.Wait()
	c.opts.Store.DeclareRetention()
	work.Go(func() { c.checkPeriodically(ctx) })
	for c.isAutomatic() {
		select {
		case <-ctx.Done():
			return
		case <-c.wanted:
		}
		for _, n := range c.takeChanged() {
			work.Go(func() { c.checkChanged(ctx, n) })
		}
	}
}

func (c *Collector) checkPeriodically(ctx context.Context) {
	interval := checkInterval
	if c.isAutomatic() {
		interval = min(interval, c.opts.Interval)
	}
	for wake.Sleep(ctx, interval) {
		for _, n := range c.opts.Store.OpenNamespaces() {
			c.NoteChange(n) // another process may have changed it, or a caller through the public store
		}
		c.opts.Store.DeclareRetention()
		c.opts.Store.Recover(ctx)
		if c.isAutomatic() {
			c.warn(ctx, c.collectStateIfDue(ctx, c.collectStore))
		}
	}
}

// takeChanged marks as busy, and returns, the namespaces that have changed and are not busy yet.
func (c *Collector) takeChanged() (taken []*persist.Namespace) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for n := range c.changed {
		if !c.busy[n] {
			c.busy[n] = true
			taken = append(taken, n)
		}
	}
	return taken
}

func (c *Collector) checkChanged(ctx context.Context, n *persist.Namespace) {
	if !wake.Sleep(ctx, settleTime) {
		return
	}
	c.mu.Lock()
	delete(c.changed, n)
	c.mu.Unlock()

	c.warn(ctx, c.collectNamespaceIfDue(ctx, n, maxWaitInBackground))

	c.mu.Lock()
	delete(c.busy, n)
	c.mu.Unlock()
	c.wake() // the namespace may have changed again
}

// AtClose does what is due once the last sandbox has been saved. Most often nothing is,
// which a few listings show. A failure is only logged, since it has lost nothing.
func (c *Collector) AtClose(ctx context.Context) {
	if !c.isAutomatic() || ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, c.opts.SaveTimeout)
	defer cancel()
	c.warn(ctx, c.collectStateIfDue(ctx, c.collectStoreQuickly))
	for _, n := range c.opts.Store.OpenNamespaces() {
		c.warn(ctx, c.collectNamespaceIfDue(ctx, n, maxWaitAtClose))
	}
}

// collectStoreQuickly is the storeCollector for a program that is waiting to exit.
func (c *Collector) collectStoreQuickly(ctx context.Context, n *persist.Namespace) (snapshot.Collected, error) {
	return snapshot.Collected{}, n.Catalog.AutoCollect(ctx, time.Now().Add(-c.opts.SnapshotAge), maxWaitAtClose)
}

// stampPath is a file whose time is that of the last collection, by any process. A manager that
// may not apply all its limits has a stamp of its own, or it would put off the collections that do.
func (c *Collector) stampPath() string {
	parts := []string{"collected"}
	for _, limit := range persist.Limits {
		if !c.opts.Store.MayApply(limit) {
			parts = append(parts, string(limit))
		}
	}
	return filepath.Join(c.opts.State.Path, strings.Join(parts, "-without-"))
}

// lastCollection returns the time at which the state directory was made, if there has been no collection.
func (c *Collector) lastCollection() time.Time {
	for _, file := range []string{c.stampPath(), filepath.Join(c.opts.State.Path, "format")} {
		if info, err := os.Stat(file); err == nil {
			return info.ModTime()
		}
	}
	return time.Time{}
}

// collectStateIfDue collects everything if the interval has passed, and otherwise trims a cache that has grown.
func (c *Collector) collectStateIfDue(ctx context.Context, collectStore storeCollector) error {
	if err := c.opts.State.Check(); err != nil {
		return err
	}
	if time.Since(c.lastCollection()).Abs() >= c.opts.Interval {
		_, err := c.collectLocal(ctx, collectStore, c.opts.Store.MayApply)
		return err
	}
	if !cache.IsDue(c.opts.State.Cache) {
		return nil
	}
	_, err := cache.Trim(ctx, c.opts.State.Cache, c.opts.MaxCache)
	return err
}

// collectNamespaceIfDue collects a namespace's store, and the bucket of its shared names, if those have grown.
func (c *Collector) collectNamespaceIfDue(ctx context.Context, n *persist.Namespace, maxWait time.Duration) error {
	storeErr := c.collectStoreIfDue(ctx, n, maxWait)
	if !c.opts.ShareNames || n.Remote() == nil {
		return storeErr
	}
	return errors.Join(storeErr, n.Catalog.AutoCollectBucket(ctx, n.Remote()))
}

func (c *Collector) collectStoreIfDue(ctx context.Context, n *persist.Namespace, maxWait time.Duration) (err error) {
	if !n.Catalog.IsDue() {
		return nil
	}
	ctx, endSpan := c.opts.Telemetry.Begin(ctx, "collect")
	defer endSpan(&err)
	if err := c.opts.State.Check(); err != nil {
		return err
	}
	return n.Catalog.AutoCollect(ctx, time.Time{}, maxWait) // snapshots expire only at the interval
}

func (c *Collector) warn(ctx context.Context, err error) {
	if err != nil && !errors.Is(ctx.Err(), context.Canceled) {
		c.opts.Logger.WarnContext(ctx, "cannot collect", "error", err)
	}
}
