package e2b

import (
	"maps"
	"slices"
	"strings"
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
