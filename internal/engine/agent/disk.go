package agent

import (
	"context"

	"github.com/sandbox/sandbox/internal/proto/wire"
)

// FlushWhile has a guest with its own kernel sync its disk before it acknowledges anything, for as long as isWanted
// returns true. It must be called before the instance is shared.
func (i *Instance) FlushWhile(isWanted func() bool) { i.client.Flushing.IsWanted = isWanted }

// Trim freezes the guest's disk, and calls discard with its free extents. See [wire.Client.Trim].
func (i *Instance) Trim(ctx context.Context, discard func([]wire.Extent)) error {
	return i.client.Trim(ctx, discard)
}
