package e2b

import (
	"context"
	"net/http"
	"sync"
	"time"
)

const (
	defaultDisk = 100 << 30
	// hardDiskFactor times [Limits.Disk] is a tenant's hard limit. Past Limits.Disk a tenant can start nothing
	// new, but may go on in its sandboxes, to finish or to delete files. Past the hard limit, the sandboxes
	// that still grow are paused, and none is resumed.
	hardDiskFactor = 2
	// collectTimeout bounds how long a request waits for its tenant's deleted data to be freed.
	collectTimeout = 10 * time.Second
)

// storedBytes is a recent measurement of what a tenant has in the state directory.
type storedBytes struct {
	// mu guards size and measured, and is held during a measurement.
	mu       sync.Mutex
	size     int64
	measured time.Time
}

// invalidate discards the measurement. It is called after anything that may have changed the size by much.
func (b *storedBytes) invalidate() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.measured = time.Time{}
}

// storedSize returns how much the tenant has in the state directory, as of at most sampleInterval ago.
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
	b.size = size
	b.measured = time.Now()
	return size, nil
}

// instancesOf returns the tenant's sandboxes that are running, or still being saved.
func (s *Server) instancesOf(t *tenant) (instances []*instance) {
	for _, e := range s.entries() {
		if inst := e.liveInstance(); e.tenant == t && inst != nil {
			instances = append(instances, inst)
		}
	}
	return instances
}

// diskUsageOf adds up what a tenant has stored and what its running sandboxes have written. If their disk
// limits could bring the total to most, it first measures each sandbox that has served a request lately.
func (s *Server) diskUsageOf(ctx context.Context, t *tenant, most int64) (int64, error) {
	total, err := t.storedSize(ctx)
	if err != nil {
		return 0, err
	}
	instances := s.instancesOf(t)
	possible := total
	for _, inst := range instances {
		possible += inst.Info().Limits.Disk
	}
	var asking sync.WaitGroup
	for _, inst := range instances {
		if possible >= most && inst.mayHaveWritten.Swap(false) {
			asking.Go(func() { inst.measure(ctx) })
		}
	}
	asking.Wait()
	for _, inst := range instances {
		total += inst.disk.Load()
	}
	return total, nil
}

// checkDisk refuses a tenant that uses at least factor times [Limits.Disk], even after its deleted data is freed.
func (s *Server) checkDisk(ctx context.Context, t *tenant, factor int64) error {
	most := factor * s.opts.Limits.Disk
	used, err := s.diskUsageOf(ctx, t, most)
	if err != nil || used < most {
		return err
	}
	s.pruneBuilds(ctx, t)
	s.collectGarbage(ctx, t, collectTimeout)
	if used, err = s.diskUsageOf(ctx, t, most); err != nil || used < most {
		return err
	}
	return statusError(http.StatusInsufficientStorage,
		"a key may have %d MiB on disk, and this one has %d; kill a sandbox, or delete a snapshot, a volume or a template",
		s.opts.Limits.Disk/mebibyte, used/mebibyte)
}

// checkDiskLimit refuses a tenant that is past [Limits.Disk]. It is called before work that adds to the disk.
func (s *Server) checkDiskLimit(ctx context.Context, t *tenant) error { return s.checkDisk(ctx, t, 1) }

// collectGarbage frees space in a tenant's store, if something there has been deleted or replaced.
func (s *Server) collectGarbage(ctx context.Context, t *tenant, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// Wait for a collection that is under way, so that the caller does not measure before it has finished.
	select {
	case t.collecting <- struct{}{}:
		defer func() { <-t.collecting }()
	case <-ctx.Done():
		return
	}
	if !t.hasGarbage.Swap(false) {
		return
	}
	defer t.stored.invalidate()
	err := t.collectStore(ctx)
	if ctx.Err() != nil {
		t.hasGarbage.Store(true)
	}
	if err != nil && s.lifetime.Err() == nil {
		s.opts.Logger.Warn("deleted snapshots were not freed", "tenant", t.name, "error", err)
	}
}

func (t *tenant) collectStore(ctx context.Context) error {
	store, err := t.manager.Snapshots()
	if err != nil {
		return err
	}
	_, err = store.Collect(ctx)
	return err
}

// pauseIfOverHardLimit pauses a sandbox that has grown, if its tenant is past the hard limit. The pause keeps
// the files, and the processes too where the engine can.
func (e *entry) pauseIfOverHardLimit(ctx context.Context, inst *instance) {
	refused := e.server.checkDisk(ctx, e.tenant, hardDiskFactor)
	if refused == nil {
		return
	}
	if failure, _ := classify(refused); failure.Code != http.StatusInsufficientStorage || !inst.canPause() {
		return
	}
	err := e.withLock(ctx, func(current *instance) error {
		if current != inst {
			return nil
		}
		if inst.keepsMemory() {
			err := e.pauseLocked(ctx, inst, true)
			if err == nil || inst.Err() != nil { // even a failed pause may have ended the sandbox
				return nil //nolint:nilerr // the sandbox has stopped writing, which is all that is wanted
			}
		}
		return e.pauseLocked(ctx, inst, false)
	})
	e.server.opts.Logger.Warn("pausing a sandbox whose tenant is past its disk limit",
		"tenant", e.tenant.name, "sandbox", e.id(), "error", err)
}
