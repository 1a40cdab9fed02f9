//go:build linux

package container

import (
	"context"
	"slices"

	"github.com/sandbox/sandbox/internal/engine/bindwatch"
)

// namesPerCall keeps one call within the protocol's bound on a value, however long the names are.
const namesPerCall = 256

// announceHostEdits tells the guest's watchers of the changes in its binds, until the sandbox ends.
func (s *Sandbox) announceHostEdits() {
	if !s.Launch.AnnounceEdits || len(s.Launch.Config.Binds) == 0 {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		<-s.Done()
		cancel()
	}()
	for _, bind := range s.Launch.Config.Binds {
		announce := func(names []string) {
			for some := range slices.Chunk(names, namesPerCall) {
				_ = s.Announce(ctx, bind.Guest, some) // the guest may have moved the bind, or have ended
			}
		}
		go bindwatch.Run(ctx, bind.Host, announce) //nolint:errcheck // a user may have no inotify instance to spare
	}
}
