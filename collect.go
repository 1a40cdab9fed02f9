package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"reflect"
	"time"

	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/snapshot"
)

// Collected is what [Manager.Collect] deleted.
type Collected struct {
	// Snapshots counts those that were past their retention, or left over from a crash.
	Snapshots int `json:"snapshots"`
	// Logs likewise.
	Logs int `json:"logs"`
	// StoreBytes were freed in the snapshot stores, and CacheBytes in the cache.
	StoreBytes int64 `json:"storeBytes"`
	CacheBytes int64 `json:"cacheBytes"`
	// Remote is what was done in the buckets of [Config.RemoteStore].
	Remote snapshot.RemoteCollected `json:"remote,omitzero"`
}

// Collect does now, in every namespace, what the manager does by itself at each
// [Config.CollectInterval]: it clears up after owners that died, deletes snapshots
// and logs that are past their retention, trims the cache, and frees what no snapshot
// needs in each namespace's [Config.RemoteStore].
func (m *Manager) Collect(ctx context.Context) (Collected, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return Collected{}, err
	}
	defer leave()
	m.recoverAbandoned(ctx)
	total, err := m.collect(ctx, m.collectStore, func(...keepLimit) bool { return true })
	remote, remoteErr := m.collectRemotes(ctx)
	total.Remote = remote
	return total, errors.Join(err, remoteErr)
}

// collectRemotes collects each bucket once, however many namespaces have it.
func (s *shared) collectRemotes(ctx context.Context) (total snapshot.RemoteCollected, _ error) {
	var errs []error
	done := map[snapshot.Remote]bool{}
	for _, space := range s.openNamespaces() { // among which collect has put those that are stored
		remote := space.remote()
		if remote == nil {
			continue
		}
		isComparable := reflect.ValueOf(remote).Comparable()
		if isComparable && done[remote] {
			continue
		}
		if isComparable {
			done[remote] = true
		}
		collected, err := space.catalog.CollectBucket(ctx, remote)
		total.Bundles += collected.Deleted
		total.Withheld += collected.Withheld
		// A machine that shares no names may have a bucket only to read from, or beside users of other keys.
		isNotOurs := errors.Is(err, fs.ErrPermission) || errors.Is(err, snapshot.ErrWrongKey)
		if isNotOurs && !s.cfg.ShareNames {
			s.cfg.Logger.WarnContext(ctx, "cannot collect a remote store", "namespace", space.name, "error", err)
		} else if err != nil {
			errs = append(errs, fmt.Errorf("the remote store of namespace %s: %w", space.name, err))
		}
	}
	return total, errors.Join(errs...)
}

// A storeCollector collects a namespace's snapshot store.
type storeCollector func(context.Context, *namespace) (snapshot.Collected, error)

// collect does all of a collection on this machine, under those limits that mayApply allows.
func (s *shared) collect(
	ctx context.Context, collectStore storeCollector, mayApply func(...keepLimit) bool,
) (total Collected, err error) {
	ctx, done := s.observe(ctx, "collect")
	defer done(&err)
	if err := s.state.Check(); err != nil {
		return total, err
	}
	// The mark comes first, so that other processes do not begin as well.
	last := s.lastCollection()
	errs := []error{os.WriteFile(s.collectedPath(), []byte("\n"), 0o600), draft.Sweep(s.state.Cache)}
	if mayApply(remainsBytes) {
		errs = append(errs, s.trimUnsaved(ctx))
	}
	spaces, err := s.storedNamespaces()
	errs = append(errs, err)
	for _, space := range spaces {
		if !mayApply(snapshotAge) {
			continue
		}
		keptErr := (&Manager{s, space}).removeOldKept(ctx)
		collected, err := collectStore(ctx, space)
		total.Snapshots += len(collected.Expired)
		total.StoreBytes += collected.Bytes
		if err := cmp.Or(err, keptErr); err != nil {
			errs = append(errs, fmt.Errorf("namespace %s: %w", space.name, err))
		}
	}
	if mayApply(logAge, logBytes) {
		if total.Logs, err = s.collectLogs(ctx, spaces); err != nil {
			errs = append(errs, fmt.Errorf("logs: %w", err))
		}
	}
	total.CacheBytes, err = cache.Trim(ctx, s.state.Cache, s.cfg.MaxCache)
	errs = append(errs, err)
	if ctx.Err() != nil { // one that was cut short is still due
		errs = append(errs, os.Chtimes(s.collectedPath(), last, last))
	}
	return total, errors.Join(errs...)
}

// collectStore is the storeCollector that frees all it can.
func (s *shared) collectStore(ctx context.Context, space *namespace) (snapshot.Collected, error) {
	store, err := space.store()
	if err != nil {
		return snapshot.Collected{}, err
	}
	// It waits for the saves and reads in progress, of which one may never end.
	ctx, cancel := context.WithTimeout(ctx, s.cfg.SaveTimeout)
	defer cancel()
	return store.Collect(ctx)
}

// collectLogs spares those that a paused sandbox is to go on with.
func (s *shared) collectLogs(ctx context.Context, spaces []*namespace) (int, error) {
	if s.logs == nil {
		return 0, nil
	}
	keep := map[string]bool{}
	for _, space := range spaces {
		err := eachHead(ctx, space.catalog, catalog.Sandbox, func(head catalog.Head, _ time.Time) {
			var had struct{ Log string }            // whatever else the settings hold
			_ = json.Unmarshal(head.Settings, &had) // then it cannot be resumed
			keep[had.Log] = true
		})
		if err != nil {
			return 0, err
		}
	}
	deleted, err := handle.Behind(s.logs).Collect(ctx, keep)
	return len(deleted), err
}
