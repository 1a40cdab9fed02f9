package sandbox

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"
)

const (
	// maxKeptNames bounds the names in a namespace that have KeptLabel.
	maxKeptNames = 100
	// defaultKeptRetention is the default of snapshot.Options.Retention.
	defaultKeptRetention = 30 * 24 * time.Hour
)

// removeOldKept deletes the names with KeptLabel that are past the retention, and the oldest beyond maxKeptNames.
func (m *Manager) removeOldKept(ctx context.Context) error {
	kept, err := m.List(ctx, map[string]string{KeptLabel: "true"})
	if err != nil {
		return err
	}
	kept = slices.DeleteFunc(kept, func(l Listing) bool { return l.State != Paused })
	retention := cmp.Or(m.cfg.Snapshots.Retention, defaultKeptRetention)
	var errs []error
	for i, l := range kept { // oldest first
		if len(kept)-i <= maxKeptNames && time.Since(l.Since) < retention {
			break
		}
		err := m.Remove(ctx, l.Name)
		if !errors.Is(err, ErrInUse) && !errors.Is(err, ErrNotFound) && !errors.Is(err, ErrClosed) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
