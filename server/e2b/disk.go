package e2b

import (
	"context"
	"net/http"
	"sync"
	"time"
)

const (
	defaultDisk = 100 << 30
	// Past [Limits.Disk] a tenant starts nothing new, but may go on in its sandboxes, to finish or to
	// delete files. Past overdraft times that, those that still grow are paused, and none is resumed.
	overdraft = 2
	// collectPatience bounds how long a request waits for its tenant's deleted data to be freed.
	collectPatience = 10 * time.Second
)

// storedBytes is a recent measurement of what a tenant has in the state directory.
type storedBytes struct {
	mu       sync.Mutex
	size     int64
	measured time.Time
}

// forget follows anything that may have added much.
func (b *storedBytes) forget() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.measured = time.Time{}
}

func (t *tenant) storedSize(ctx context.Context) (int64, error) {
	b := &t.stored
	b.mu.Lock()
	defer b.mu.Unlock()
	if time.Since(b.measured) < sampleInterval {
		return b.size, nil
	}
	size, err := t.manager.DiskUsage(ctx)
	if err != nil {
		return 0, err
	}
	b.size, b.measured = size, time.Now()
	return size, nil
}

func (s *Server) guestsOf(t *tenant) (guests []*guest) {
	for _, e := range s.entries() {
		if g := e.guest.Load(); e.tenant == t && g != nil {
			guests = append(guests, g)
		}
	}
	return guests
}

// diskOf adds up what a tenant has stored and what its running sandboxes have written. If those could
// bring it to most, it first asks each that has served a request since it was last asked.
func (s *Server) diskOf(ctx context.Context, t *tenant, most int64) (int64, error) {
	total, err := t.storedSize(ctx)
	if err != nil {
		return 0, err
	}
	guests, possible := s.guestsOf(t), total
	for _, g := range guests {
		possible += g.Info().Limits.Disk
	}
	var asking sync.WaitGroup
	for _, g := range guests {
		if possible >= most && g.mayHaveWritten.Swap(false) {
			asking.Go(func() { g.measure(ctx) })
		}
	}
	asking.Wait()
	for _, g := range guests {
		total += g.disk.Load()
	}
	return total, nil
}

// checkDisk refuses if a tenant takes at least factor times its limit, once what it has deleted is freed.
func (s *Server) checkDisk(ctx context.Context, t *tenant, factor int64) error {
	most := factor * s.opts.Limits.Disk
	used, err := s.diskOf(ctx, t, most)
	if err != nil || used < most {
		return err
	}
	s.freeGarbage(ctx, t, collectPatience)
	if used, err = s.diskOf(ctx, t, most); err != nil || used < most {
		return err
	}
	return refusal(http.StatusInsufficientStorage,
		"a key may have %d MiB on disk, and this one has %d; kill a sandbox, or delete a snapshot or a volume",
		s.opts.Limits.Disk/mebibyte, used/mebibyte)
}

// checkRoom comes before work that adds to what a tenant has.
func (s *Server) checkRoom(ctx context.Context, t *tenant) error { return s.checkDisk(ctx, t, 1) }

// freeGarbage collects a tenant's store, if something there has been deleted or replaced.
func (s *Server) freeGarbage(ctx context.Context, t *tenant, patience time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	select { // so that a request does not go by a collection that is under way
	case t.collecting <- struct{}{}:
		defer func() { <-t.collecting }()
	case <-ctx.Done():
		return
	}
	if !t.hasGarbage.Swap(false) {
		return
	}
	defer t.stored.forget()
	store, err := t.manager.Snapshots()
	if err == nil {
		_, err = store.Collect(ctx)
	}
	if ctx.Err() != nil {
		t.hasGarbage.Store(true)
	}
	if err != nil && s.lifetime.Err() == nil {
		s.opts.Logger.Warn("deleted snapshots were not freed", "tenant", t.name, "error", err)
	}
}

// pauseIfOverdrawn stops a sandbox that has grown although its tenant is far past the limit. A pause
// keeps its files, and its processes too where the engine can.
func (e *entry) pauseIfOverdrawn(ctx context.Context, g *guest) {
	refused := e.server.checkDisk(ctx, e.tenant, overdraft)
	if refused == nil {
		return
	}
	if failure, _ := classify(refused); failure.Code != http.StatusInsufficientStorage || !g.canPause() {
		return
	}
	err := e.inTurn(ctx, func() error {
		if e.guest.Load() != g {
			return nil
		}
		if g.keepsMemory() && e.pause(ctx, g, true) == nil {
			return nil
		}
		if e.guest.Load() != g { // it ended in that attempt
			return nil
		}
		return e.pause(ctx, g, false)
	})
	e.server.opts.Logger.Warn("pausing a sandbox whose tenant is past its disk limit",
		"tenant", e.tenant.name, "sandbox", e.id(), "error", err)
}
