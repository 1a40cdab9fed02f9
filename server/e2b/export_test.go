package e2b

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"
)

// Routes lists every pattern that is served, with each procedure by itself.
func Routes() (control, inGuest []string) {
	s := new(Server)
	for pattern := range s.instanceRoutes() {
		methods := map[string]service{"POST /process.Process/": processService(),
			"POST /filesystem.Filesystem/": filesystemService()}[pattern]
		for name := range methods {
			inGuest = append(inGuest, pattern+name)
		}
		if !strings.HasSuffix(pattern, "/") || methods == nil {
			inGuest = append(inGuest, pattern)
		}
	}
	return slices.Sorted(maps.Keys(s.controlRoutes())), inGuest
}

// Parameters lists those of each control route's query.
var Parameters = parameters

// UseUpMemory takes all but some bytes of the memory that a server has for each tenant.
func (s *Server) UseUpMemory(spare int64) {
	for _, t := range s.tenants {
		t.memory.TryAcquire(maxTenantMemory - spare)
	}
}

// ShortenTimeouts shortens the server's waits, until the test ends. Call it before a server is made.
func ShortenTimeouts(t *testing.T) {
	oldTimeout, oldInterval := stallTimeout, collectInterval
	stallTimeout, collectInterval = 300*time.Millisecond, 50*time.Millisecond
	t.Cleanup(func() { stallTimeout, collectInterval = oldTimeout, oldInterval })
}

// SampleOften has guests measured at short intervals, until the test ends. Call it before a server is made.
func SampleOften(t *testing.T) {
	old := sampleInterval
	sampleInterval = 100 * time.Millisecond
	t.Cleanup(func() { sampleInterval = old })
}

// WithoutHostPaths is how a loss is told to a client.
var WithoutHostPaths = withoutHostPaths
