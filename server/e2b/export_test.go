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
	for pattern := range s.guestRoutes() {
		methods := map[string]service{"POST /process.Process/": processService(), "POST /filesystem.Filesystem/": filesystemService()}[pattern]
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

// Crowd takes all but some bytes of the memory that a server has for each tenant.
func (s *Server) Crowd(spare int64) {
	for _, t := range s.tenants {
		t.memory.TryAcquire(maxHeld - spare)
	}
}

// Hurry shortens the waits, until the test ends. Call it before a server is made.
func Hurry(t *testing.T) {
	oldPatience, oldInterval := patience, collectInterval
	patience, collectInterval = 300*time.Millisecond, 50*time.Millisecond
	t.Cleanup(func() { patience, collectInterval = oldPatience, oldInterval })
}

// SampleOften has guests measured at short intervals, until the test ends. Call it before a server is made.
func SampleOften(t *testing.T) {
	old := sampleInterval
	sampleInterval = 100 * time.Millisecond
	t.Cleanup(func() { sampleInterval = old })
}

// WithoutHostPaths is how a loss is told to a client.
var WithoutHostPaths = withoutHostPaths
