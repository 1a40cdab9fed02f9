package agent

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

// These are the parts of [provider.Saver] that the agent can do. An engine adds
// Mount and Changes, with the help of MountLayer and WalkLayer if it needs it.

// Freeze implements [provider.Saver].
func (i *Instance) Freeze(ctx context.Context) error { return i.client.Freeze(ctx) }

// Thaw implements [provider.Saver].
func (i *Instance) Thaw(ctx context.Context) error {
	isFirstAfterRestore := i.restored.Swap(false)
	seed := []byte(rand.Text() + rand.Text())
	return i.client.Thaw(ctx, wire.Thaw{Now: time.Now().UnixNano(), Seed: seed, Restored: isFirstAfterRestore})
}

// Walk implements [provider.Saver].
func (i *Instance) Walk(ctx context.Context, dir string, skip []string, w provider.TreeWriter) error {
	return i.client.Walk(ctx, wire.Walk{Dir: dir, Skip: skip, FindHoles: i.findHoles}, w)
}

// MountLayer has the agent put in place a layer that the engine has supplied.
func (i *Instance) MountLayer(ctx context.Context, n int, at string) error {
	return i.client.Mount(ctx, n, at)
}

// CopyLayer has the agent of a guest that cannot mount copy a tree in as layer n. A nil source is an empty tree.
func (i *Instance) CopyLayer(ctx context.Context, n int, at string, source provider.TreeSource) error {
	return i.client.Copy(ctx, n, at, func(w provider.TreeWriter) error {
		if source == nil {
			return nil
		}
		return source(ctx, w)
	})
}

// WalkLayer writes the changes in layer n, for a guest that holds its own layers.
func (i *Instance) WalkLayer(ctx context.Context, n int, w provider.TreeWriter) error {
	return i.client.Changes(ctx, n, w)
}

// PrepareDump makes a frozen guest fit for CRIU, or an older gVisor, to dump, until the thaw. The guest's outbound
// connections end.
func (i *Instance) PrepareDump(ctx context.Context) error { return i.client.PrepareDump(ctx) }

// Chown implements [provider.Saver].
func (i *Instance) Chown(ctx context.Context, files []provider.Entry) error {
	owners := make([]wire.Owner, len(files))
	for n, file := range files {
		owners[n] = wire.Owner{Path: file.Path, Mode: file.Mode, UID: file.UID, GID: file.GID}
	}
	return i.client.Chown(ctx, owners)
}
