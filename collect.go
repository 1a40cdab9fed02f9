package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox/internal/cache"
	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/draft"
	"github.com/sandbox/sandbox/internal/handle"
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
}

// Collect does now, in every namespace, what the manager does by itself at each
// [Config.CollectInterval]: it clears up after owners that died, deletes snapshots
// and logs that are past their retention, and trims the cache.
func (m *Manager) Collect(ctx context.Context) (Collected, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return Collected{}, err
	}
	defer leave()
	m.recoverAbandoned(ctx)
	return m.collect(ctx)
}

// collectedPath has the time of the last collection, by any process.
func (s *shared) collectedPath() string { return filepath.Join(s.state.Path, "collected") }

func (s *shared) collectionIsDue() bool {
	last, err := os.Stat(s.collectedPath())
	return s.cfg.CollectInterval > 0 && (err != nil || time.Since(last.ModTime()).Abs() >= s.cfg.CollectInterval)
}

func (s *shared) collect(ctx context.Context) (total Collected, err error) {
	ctx, done := s.observe(ctx, "collect")
	defer done(&err)
	if err := s.state.Check(); err != nil {
		return total, err
	}
	errs := []error{os.WriteFile(s.collectedPath(), []byte("\n"), 0o600), draft.Sweep(s.state.Cache)}
	stores, _ := os.ReadDir(s.storesDir()) // there may be none yet
	for _, entry := range stores {
		collected, err := s.collectStore(ctx, filepath.Join(s.storesDir(), entry.Name()))
		total.Snapshots, total.StoreBytes = total.Snapshots+len(collected.Expired), total.StoreBytes+collected.Bytes
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", entry.Name(), err))
		}
	}
	if total.Logs, err = s.collectLogs(ctx, stores); err != nil {
		errs = append(errs, fmt.Errorf("logs: %w", err))
	}
	total.CacheBytes, err = cache.Trim(ctx, s.state.Cache, s.cfg.MaxCache)
	return total, errors.Join(append(errs, err)...)
}

func (s *shared) collectStore(ctx context.Context, dir string) (snapshot.Collected, error) {
	store, err := snapshot.Open(dir, s.cfg.Snapshots)
	if err != nil {
		return snapshot.Collected{}, err
	}
	// It waits for a moment without saves, which a busy store may not have.
	ctx, cancel := context.WithTimeout(ctx, s.cfg.SaveTimeout)
	defer cancel()
	return store.Collect(ctx)
}

// collectLogs spares those that a paused sandbox is to go on with.
func (s *shared) collectLogs(ctx context.Context, stores []os.DirEntry) (int, error) {
	if s.logs == nil {
		return 0, nil
	}
	keep := map[string]bool{}
	for _, entry := range stores {
		c, err := catalog.New(filepath.Join(s.storesDir(), entry.Name()), catalog.Options{Key: s.cfg.Snapshots.Key})
		if err == nil {
			err = eachHead(ctx, c, catalog.Sandbox, func(head catalog.Head, _ time.Time) {
				var had struct{ Log string }            // whatever else the settings hold
				_ = json.Unmarshal(head.Settings, &had) // then it cannot be resumed
				keep[had.Log] = true
			})
		}
		if err != nil {
			return 0, err
		}
	}
	deleted, err := handle.Behind(s.logs).Collect(ctx, keep)
	return len(deleted), err
}
