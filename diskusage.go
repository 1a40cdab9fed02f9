package sandbox

import (
	"context"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/catalog"
)

// DiskUsage estimates the bytes that this namespace has in the state directory: its snapshots and
// saves, their unpacked copies, its logs, and the remains of saves that failed. What has been deleted
// counts until it is collected. [Sandbox.Usage] has what a running sandbox has written since it started.
func (m *Manager) DiskUsage(ctx context.Context) (total int64, _ error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return 0, err
	}
	defer leave()
	err = m.space.catalog.Do(ctx, func(t *catalog.Tx) (err error) {
		total, err = t.DiskUsage()
		return err
	})
	if err != nil {
		return 0, err
	}
	remains, err := m.Unsaved(ctx)
	if err != nil {
		return 0, err
	}
	for _, r := range remains {
		total += r.Size
	}
	total += cache.DiskUsage(ctx, filepath.Join(m.state.Path, "audit", catalog.FileName("in", m.space.name)))
	return total, ctx.Err()
}
