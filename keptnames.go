package sandbox

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/store/catalog"
)

// maxKeptNames bounds the names in a namespace that have KeptLabel.
const maxKeptNames = 100

// removeOldKept deletes the names with KeptLabel that are past the retention, and the oldest beyond maxKeptNames.
func (m *Manager) removeOldKept(ctx context.Context) error {
	kept, err := m.list(ctx, map[string]string{KeptLabel: "true"})
	if err != nil {
		return err
	}
	kept = slices.DeleteFunc(kept, func(l Listing) bool { return l.State != Paused })
	retention := cmp.Or(m.cfg.Snapshots.Retention, catalog.DefaultRetention)
	var errs []error
	for i, l := range kept { // oldest first
		if len(kept)-i <= maxKeptNames && time.Since(l.Since) < retention {
			break
		}
		err := m.remove(ctx, catalog.Sandbox, l.Name)
		if !errors.Is(err, ErrInUse) && !errors.Is(err, ErrNotFound) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
