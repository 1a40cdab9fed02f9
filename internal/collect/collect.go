// Package collect deletes what a state directory no longer needs: expired snapshots, logs, kept
// names and remains, what no snapshot refers to, and the oldest entries of the cache.
//
// This file has the collection itself. schedule.go decides when a manager collects without being asked.
package collect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"reflect"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/telemetry"
	"github.com/sandbox/sandbox/snapshot"
)

// Options set up a Collector.
type Options struct {
	State     *state.Dir
	Store     *persist.Store
	Logs      gate.Logs
	Telemetry *telemetry.Recorder
	Logger    *slog.Logger

	// CollectImages frees what no built image needs, and the steps of builds that were last used before stepsSince.
	CollectImages func(ctx context.Context, stepsSince time.Time) (freed int64, _ error)

	// Interval is the time between whole collections. If it is negative, nothing is collected unasked.
	Interval time.Duration
	// SnapshotAge is how long a snapshot is kept after its last use.
	SnapshotAge time.Duration
	// These are the public Config's fields of those names.
	MaxCache    int64
	ShareNames  bool
	SaveTimeout time.Duration
}

// A Collector is safe for concurrent use.
type Collector struct {
	opts Options
	// wanted wakes Run.
	wanted chan struct{}

	// mu guards changed, which holds the namespaces that may have become due, and busy, which holds those in hand.
	mu            sync.Mutex
	changed, busy map[*persist.Namespace]bool
}

// New returns a Collector, which does nothing by itself until Run.
func New(opts Options) *Collector {
	return &Collector{
		opts:    opts,
		wanted:  make(chan struct{}, 1),
		changed: map[*persist.Namespace]bool{},
		busy:    map[*persist.Namespace]bool{},
	}
}

// A Result is what was deleted. It converts to the public Collected.
type Result struct {
	Snapshots  int
	Logs       int
	StoreBytes int64
	CacheBytes int64
	Remote     snapshot.RemoteCollected
}

// All recovers dead owners' sandboxes, and then collects everything, in the buckets too.
// It goes by this manager's limits, whatever other programs have declared.
func (c *Collector) All(ctx context.Context) (Result, error) {
	c.opts.Store.Recover(ctx)
	always := func(...persist.Limit) bool { return true }
	result, localErr := c.collectLocal(ctx, c.collectStore, always)
	var remoteErr error
	result.Remote, remoteErr = c.collectBuckets(ctx)
	return result, errors.Join(localErr, remoteErr)
}

// A storeCollector collects one namespace's snapshot store.
type storeCollector func(context.Context, *persist.Namespace) (snapshot.Collected, error)

// collectLocal collects all that is on this machine, under those limits that mayApply allows.
func (c *Collector) collectLocal(
	ctx context.Context, collectStore storeCollector, mayApply func(...persist.Limit) bool,
) (total Result, err error) {
	ctx, endSpan := c.opts.Telemetry.Begin(ctx, "collect")
	defer endSpan(&err)
	if err := c.opts.State.Check(); err != nil {
		return total, err
	}
	var failures []error
	note := func(err error) { failures = append(failures, err) }

	// The stamp comes first, so that other processes do not begin as well.
	stamp, last := c.stampPath(), c.lastCollection()
	note(os.WriteFile(stamp, []byte("\n"), 0o600))
	note(cache.SweepDrafts(c.opts.State.Cache))
	if mayApply(persist.RemainsBytes) {
		note(c.opts.Store.TrimRemains(ctx))
	}
	namespaces, err := c.opts.Store.StoredNamespaces()
	note(err)
	if mayApply(persist.SnapshotAge) {
		for _, n := range namespaces {
			note(collectNamespace(ctx, n, collectStore, &total))
		}
		freed, err := c.opts.CollectImages(ctx, time.Now().Add(-c.opts.SnapshotAge))
		total.StoreBytes += freed
		note(err)
	}
	if mayApply(persist.LogAge, persist.LogBytes) {
		total.Logs, err = c.collectLogs(ctx, namespaces)
		note(err)
	}
	total.CacheBytes, err = cache.Trim(ctx, c.opts.State.Cache, c.opts.MaxCache)
	note(err)
	if ctx.Err() != nil { // a collection that was cut short is still due
		note(os.Chtimes(stamp, last, last))
	}
	return total, errors.Join(failures...)
}

func collectNamespace(ctx context.Context, n *persist.Namespace, collectStore storeCollector, total *Result) error {
	keptErr := n.RemoveOldKept(ctx)
	collected, storeErr := collectStore(ctx, n)
	total.Snapshots += len(collected.Expired)
	total.StoreBytes += collected.Bytes
	if err := cmp.Or(storeErr, keptErr); err != nil {
		return fmt.Errorf("namespace %s: %w", n.Name, err)
	}
	return nil
}

// collectStore is the storeCollector that frees all it can.
func (c *Collector) collectStore(ctx context.Context, n *persist.Namespace) (snapshot.Collected, error) {
	store, err := n.Snapshots()
	if err != nil {
		return snapshot.Collected{}, err
	}
	// It waits for the saves and reads in progress, of which one may never end.
	ctx, cancel := context.WithTimeout(ctx, c.opts.SaveTimeout)
	defer cancel()
	return store.Collect(ctx)
}

// collectLogs spares the logs that paused sandboxes are to go on with.
func (c *Collector) collectLogs(ctx context.Context, namespaces []*persist.Namespace) (int, error) {
	keep := map[string]bool{}
	for _, n := range namespaces {
		ids, err := n.LogsToResume(ctx)
		if err != nil {
			return 0, fmt.Errorf("logs: %w", err)
		}
		for _, id := range ids {
			keep[id] = true
		}
	}
	deleted, err := c.opts.Logs.Collect(ctx, keep)
	if err != nil {
		return deleted, fmt.Errorf("logs: %w", err)
	}
	return deleted, nil
}

// collectBuckets collects each bucket once, however many namespaces have it.
func (c *Collector) collectBuckets(ctx context.Context) (total snapshot.RemoteCollected, _ error) {
	var failures []error
	done := map[snapshot.Remote]bool{}
	for _, n := range c.opts.Store.OpenNamespaces() { // collectLocal has opened all that are stored
		remote := n.Remote()
		if remote == nil {
			continue
		}
		if reflect.ValueOf(remote).Comparable() {
			if done[remote] {
				continue
			}
			done[remote] = true
		}
		collected, err := n.Catalog.CollectBucket(ctx, remote)
		total.Bundles += collected.Deleted
		total.Withheld += collected.Withheld
		// A machine that shares no names may have a bucket only to read from, or beside users of other keys.
		isNotOurs := errors.Is(err, fs.ErrPermission) || errors.Is(err, snapshot.ErrWrongKey)
		if isNotOurs && !c.opts.ShareNames {
			c.opts.Logger.WarnContext(ctx, "cannot collect a remote store", "namespace", n.Name, "error", err)
		} else if err != nil {
			failures = append(failures, fmt.Errorf("the remote store of namespace %s: %w", n.Name, err))
		}
	}
	return total, errors.Join(failures...)
}
