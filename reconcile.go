package sandbox

import (
	"maps"
	"slices"
	"time"
)

// tidyInterval is how often leftovers are looked for, and a collection is considered.
const tidyInterval = time.Minute

// reconcile holds reality to what was declared, until the manager is closed. Each
// step starts whatever is due without waiting for it, and says when it is next due.
func (s *shared) reconcile() {
	defer close(s.reconciled)
	timer, nextTidy := time.NewTimer(0), time.Now().Add(s.tidyInterval())
	defer timer.Stop()
	s.declareRetention()
	for {
		select {
		case <-s.lifetime.Done():
			return
		case <-s.changed:
		case <-timer.C:
		}
		now := time.Now()
		if !now.Before(nextTidy) {
			nextTidy = now.Add(s.tidyInterval())
			s.startTidying()
		}
		s.startTidyingChanged()
		next, boxes := nextTidy, s.boxes()
		for _, b := range boxes {
			next = earliest(next, b.reconcile(now))
		}
		for _, p := range s.openPools() {
			next = earliest(next, p.reconcile(now))
		}
		if len(boxes) > 0 {
			next = earliest(next, s.relievePressure(now))
		}
		timer.Reset(time.Until(next))
	}
}

// earliest takes the zero time for never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// wake has the loop look again.
func (s *shared) wake() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

func (s *shared) boxes() []*box {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.sandboxes))
}

func (s *shared) openPools() []*Pool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.pools))
}

func (s *shared) tidyInterval() time.Duration {
	if s.cfg.CollectInterval < 0 {
		return tidyInterval
	}
	return min(tidyInterval, s.cfg.CollectInterval)
}
