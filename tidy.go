package sandbox

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/snapshot"
)

// This file decides when a manager collects by itself: all of the state directory at each
// Config.CollectInterval, and in between whatever has grown. Both are checked as the manager closes
// too, since a process may live for less than a second.

const (
	// settleTime lets the save that changed a store finish, and delete the one before it.
	settleTime = 250 * time.Millisecond
	// These bound the wait for saves and reads in progress, in the background and in Close.
	backgroundPatience = time.Minute
	closingPatience    = 2 * time.Second
)

// collectedPath has the time of the last collection, by any process.
// A manager that may not apply all its limits has a mark of its own, or it would put off the collections that do.
func (s *shared) collectedPath() string {
	name := "collected"
	for _, limit := range []keepLimit{snapshotAge, logAge, logBytes, remainsBytes} {
		if !s.mayApply(limit) {
			name += "-without-" + string(limit)
		}
	}
	return filepath.Join(s.state.Path, name)
}

// lastCollection gives the time at which the state directory was made, if there has been none.
func (s *shared) lastCollection() time.Time {
	for _, path := range []string{s.collectedPath(), filepath.Join(s.state.Path, "format")} {
		if info, err := os.Stat(path); err == nil {
			return info.ModTime()
		}
	}
	return time.Time{}
}

func (s *shared) collectsByItself() bool { return s.cfg.CollectInterval > 0 }

func (s *shared) expiry() time.Time {
	return time.Now().Add(-cmp.Or(s.cfg.Snapshots.Retention, catalog.DefaultRetention))
}

// inBackground runs work in a goroutine that Close cancels and waits for, unless the manager is closed.
func (s *shared) inBackground(work func(context.Context)) {
	ctx, leave, err := s.enter(context.Background())
	if err != nil {
		return
	}
	go func() {
		defer leave()
		work(ctx)
	}()
}

// startTidying is the work of each tidyInterval.
func (s *shared) startTidying() {
	for _, space := range s.openNamespaces() {
		space.hasChanged.Store(true) // by another process, or through Manager.Snapshots
	}
	if !s.isTidying.CompareAndSwap(false, true) {
		return
	}
	s.inBackground(func(ctx context.Context) {
		defer s.isTidying.Store(false)
		s.declareRetention()
		s.recoverAbandoned(ctx)
		if s.collectsByItself() {
			s.warnUncollected(ctx, s.tidyState(ctx, s.collectStore))
		}
	})
}

// startTidyingChanged looks at each namespace in which a snapshot has been added or deleted.
func (s *shared) startTidyingChanged() {
	if !s.collectsByItself() {
		return
	}
	for _, space := range s.openNamespaces() {
		if !space.hasChanged.Load() || !space.isTidying.CompareAndSwap(false, true) {
			continue
		}
		s.inBackground(func(ctx context.Context) {
			defer s.wake() // it may have changed again
			defer space.isTidying.Store(false)
			if wake.After(ctx, settleTime) {
				space.hasChanged.Store(false)
				s.warnUncollected(ctx, s.tidyNamespace(ctx, space, backgroundPatience))
			}
		})
	}
}

// collectAtClose does what is due once the last sandbox has been saved. Most often nothing is, which
// a few listings show. A failure is logged, since it has lost nothing.
func (s *shared) collectAtClose(ctx context.Context) {
	if !s.collectsByItself() || ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, s.cfg.SaveTimeout)
	defer cancel()
	errs := []error{s.tidyState(ctx, s.collectStoreQuickly)}
	for _, space := range s.openNamespaces() {
		errs = append(errs, s.tidyNamespace(ctx, space, closingPatience))
	}
	s.warnUncollected(ctx, errors.Join(errs...))
}

// collectStoreQuickly is the storeCollector for a program that is waiting to exit.
func (s *shared) collectStoreQuickly(ctx context.Context, space *namespace) (snapshot.Collected, error) {
	return snapshot.Collected{}, space.catalog.Tidy(ctx, s.expiry(), closingPatience)
}

// tidyState collects everything if the interval has passed, and otherwise trims a cache that has grown.
func (s *shared) tidyState(ctx context.Context, collectStore storeCollector) error {
	if err := s.state.Check(); err != nil {
		return err
	}
	if time.Since(s.lastCollection()).Abs() >= s.cfg.CollectInterval {
		_, err := s.collect(ctx, collectStore, s.mayApply)
		return err
	}
	if !cache.IsDue(s.state.Cache) {
		return nil
	}
	_, err := cache.Trim(ctx, s.state.Cache, s.cfg.MaxCache)
	return err
}

// tidyNamespace collects a namespace's store, and the bucket of its shared names, if those are due.
func (s *shared) tidyNamespace(ctx context.Context, space *namespace, patience time.Duration) error {
	err := s.tidyStore(ctx, space, patience)
	if s.cfg.ShareNames && space.remote() != nil {
		return errors.Join(err, space.catalog.TidyBucket(ctx, space.remote()))
	}
	return err
}

func (s *shared) tidyStore(ctx context.Context, space *namespace, patience time.Duration) (err error) {
	if !space.catalog.IsDue() {
		return nil
	}
	ctx, done := s.observe(ctx, "collect")
	defer done(&err)
	if err := s.state.Check(); err != nil {
		return err
	}
	return space.catalog.Tidy(ctx, time.Time{}, patience) // snapshots expire only at the interval
}

func (s *shared) warnUncollected(ctx context.Context, err error) {
	if err != nil && !errors.Is(ctx.Err(), context.Canceled) {
		s.cfg.Logger.WarnContext(ctx, "cannot collect", "error", err)
	}
}
