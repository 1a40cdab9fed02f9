//go:build linux

package disk

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/provider"
)

// Find returns the cached disk with the given [Layers.Identity], whichever release named it. The result's Count is not
// set.
func (p Packer) Find(ctx context.Context, identity string) (Layers, error) {
	dir := filepath.Dir(p.path(""))
	entries, _ := os.ReadDir(dir) // without the directory, no disk is found
	for _, entry := range entries {
		disk := Layers{Path: filepath.Join(dir, entry.Name())}
		if found, err := disk.Identity(); err == nil && found == identity {
			return disk, cache.Hold(ctx, p.Dirs, disk.Path)
		}
	}
	return Layers{}, fmt.Errorf("%w: the snapshot needs the cached disk %.32s, which is not in %s",
		provider.ErrIncompatible, identity, dir)
}
