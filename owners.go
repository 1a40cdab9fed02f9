package sandbox

import (
	"context"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/ownermark"
	"github.com/sandbox/sandbox/provider"
)

const ownersAtOnce = 256

// restoreOwners has the guest give a tree the owners that a host without root could
// not. That copies those files up, but its user could not otherwise change them.
func (b *box) restoreOwners(ctx context.Context, lower catalog.Checkout, dir string) error {
	if !lower.LostOwners || !b.info.Capabilities.Has(provider.Users) {
		return nil
	}
	if reader, ok := b.saver.(ownermark.Reader); ok && reader.ReadsOwnerMarks() && lower.HasOwnerMarks {
		return nil
	}
	var owned []provider.Entry
	err := b.manager().space.catalog.Do(ctx, func(t *catalog.Tx) error {
		top, err := t.Top(lower.Tree)
		if err != nil {
			return err
		}
		return t.Entries(ctx, top, func(e provider.Entry) error {
			if e.UID|e.GID != 0 {
				owned = append(owned, provider.Entry{Path: path.Join(dir, e.Path), Mode: e.Mode, UID: e.UID, GID: e.GID})
			}
			return nil
		})
	})
	for batch := range slices.Chunk(owned, ownersAtOnce) {
		if err == nil {
			err = b.saver.Chown(ctx, batch)
		}
	}
	return err
}
