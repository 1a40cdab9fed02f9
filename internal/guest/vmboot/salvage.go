//go:build linux

package vmboot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// syncedMark is a file that the first release's agent created once it had written out its disk at the end. Such a
// disk has no journal, so without the mark it may hold any mixture of old and new blocks.
const syncedMark = changesDir + "/whole"

// openSalvage mounts the changes disk that an earlier machine left, and returns that machine's layers.
func openSalvage(l *layers) (guest.Layers, error) {
	if !l.cfg.Unjournalled {
		_, err := mountChanges() // the mount replays the journal
		return &salvagedLayers{layers: l, opened: map[int]openedLayer{}}, err
	}
	if err := mountDisk(0, unix.MS_RDONLY, ""); err != nil {
		return nil, err
	}
	if _, err := os.Stat(syncedMark); err != nil {
		return nil, errors.New("the machine stopped before it had written out its disk")
	}
	return unjournalledLayers{l}, nil
}

// salvagedLayers reads the changes in an earlier machine's layers. It mounts an overlay again only if the upper
// directory alone does not tell what changed.
type salvagedLayers struct {
	*layers
	// opened needs no lock, since only the jobs of inInitramfs use it.
	opened map[int]openedLayer
}

// An openedLayer is a salvaged layer whose disks have been looked for.
type openedLayer struct {
	// lowers is nil if a disk is lost. The changes can still be read unless they refer to that disk.
	lowers []string
	// mount mounts the overlay, the first time that it is called. It must run through inInitramfs.
	mount func() error
}

// Changes writes what the earlier machine changed in layer n.
func (r *salvagedLayers) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	var layer openedLayer
	_ = r.inInitramfs(func() error { // a failure is left to layer.mount
		layer = r.open(n)
		return nil
	})
	merged := func() (*os.Root, error) {
		if err := r.inInitramfs(layer.mount); err != nil {
			return nil, err
		}
		return r.openRoot(mergedDir(n))
	}
	return r.walk(ctx, n, layer.lowers, merged, w)
}

// open mounts the disks under layer n, the first time that it is called for n. It must run through inInitramfs.
func (r *salvagedLayers) open(n int) openedLayer {
	if layer, isOpen := r.opened[n]; isOpen {
		return layer
	}
	layer := openedLayer{lowers: r.lowersOf(n), mount: sync.OnceValue(func() error { return r.mountOverlay(n) })}
	if err := r.mountLowers(n); err != nil {
		lost := fmt.Errorf("a renamed directory or a hard link needs a disk that the cache has lost: %w", err)
		layer = openedLayer{mount: func() error { return lost }}
	}
	r.opened[n] = layer
	return layer
}

// unjournalledLayers reads the overlays of the first release, whose upper directories hold all the changes.
type unjournalledLayers struct{ *layers }

// Changes writes the upper directory of layer n.
func (r unjournalledLayers) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	upper, err := r.openRoot(upperDir(n))
	if err != nil {
		return err
	}
	defer upper.Close()
	return (&tree.Walker{Upper: true}).Walk(ctx, upper, w)
}
