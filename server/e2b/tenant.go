package e2b

import (
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/sandbox/sandbox"
)

// maxListings bounds the directory listings that a tenant has in progress.
const maxListings = 4

// collectInterval is how often a tenant's deleted data is freed. Tests shorten it.
var collectInterval = time.Minute

// A tenant is the holder of one API key.
type tenant struct {
	name string
	key  string
	// manager is limited to the tenant's namespace.
	manager *sandbox.Manager
	// requests throttles the API. ports throttles the guests' ports separately, since the public may reach those.
	requests, ports throttle
	// sandboxes counts the sandboxes that exist or are starting.
	sandboxes atomic.Int64
	// listings has an element for each directory listing in progress.
	listings chan struct{}
	// memory counts the request bodies and the cells' results that the server holds for the tenant.
	memory *semaphore.Weighted
	// hasGarbage says that the tenant's store has something to free.
	hasGarbage atomic.Bool
	// collecting is full while the store is collected. It is a channel so that a waiting request can give up.
	collecting chan struct{}
	stored     storedBytes
	// building has an element for each build that is at work, and uploading is full while a build's files arrive.
	building, uploading chan struct{}
	// mu guards builds, and the records of the tenant's snapshots, volumes and templates.
	mu sync.Mutex
	// builds has the builds that have begun and not ended, by id.
	builds map[string]*runningBuild
}

// addTenants makes a tenant for each API key, and starts to collect its garbage.
func (s *Server) addTenants(m *sandbox.Manager) error {
	for name, key := range s.opts.Keys {
		manager, err := m.In(name)
		if err != nil {
			return err
		}
		most := s.opts.Limits.Requests
		t := &tenant{
			name: name, key: key, manager: manager, requests: newThrottle(most), ports: newThrottle(most),
			listings: make(chan struct{}, maxListings), memory: semaphore.NewWeighted(maxTenantMemory),
			collecting: make(chan struct{}, 1), uploading: make(chan struct{}, 1),
			building: make(chan struct{}, maxParallelBuilds), builds: map[string]*runningBuild{},
		}
		t.hasGarbage.Store(true) // an earlier server may have left garbage
		s.tenants = append(s.tenants, t)
		s.work.Go(func() { s.collect(t) })
	}
	return nil
}

// collect frees a tenant's deleted data at intervals, until the server ends.
func (s *Server) collect(t *tenant) {
	ticks := time.Tick(collectInterval)
	for {
		select {
		case <-s.lifetime.Done():
			return
		case <-ticks:
		}
		s.collectGarbage(s.lifetime, t, time.Minute)
	}
}

// reserve counts sandboxes that are about to start against the tenant's limit, or fails and counts none.
func (s *Server) reserve(t *tenant, count int) error {
	most := s.opts.Limits.Sandboxes
	total := t.sandboxes.Add(int64(count))
	if total > int64(most) {
		t.sandboxes.Add(int64(-count))
		return statusError(http.StatusTooManyRequests,
			"a key may have %d sandboxes, running or paused; kill one first", most)
	}
	return nil
}
