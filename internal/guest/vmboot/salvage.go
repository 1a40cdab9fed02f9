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

// wholeMark is on a disk that the first release's agent wrote out at the end. Such a disk
// has no journal, so without the mark it may hold any mixture of old and new.
const wholeMark = changesDir + "/whole"

// openRemains takes the place of a root, in a machine that only reads an earlier one's changes.
func openRemains(l *layers) (guest.Layers, error) {
	if !l.cfg.Unjournalled {
		_, err := mountChanges() // which replays the journal
		return &remains{layers: l, opened: map[int]openedLayer{}}, err
	}
	if _, err := mountDisk(0, unix.MS_RDONLY, ""); err != nil {
		return nil, err
	}
	if _, err := os.Stat(wholeMark); err != nil {
		return nil, errors.New("the machine stopped before it had written out its disk")
	}
	return unjournalledRemains{l}, nil
}

// remains mounts an earlier machine's overlays again, as far as it takes to read their changes.
type remains struct {
	*layers
	// opened is used only by the jobs of layers.
	opened map[int]openedLayer
}

type openedLayer struct {
	// lowers is nil if a disk is lost. The changes can still be read unless they refer to it.
	lowers []string
	// mount mounts the overlay, once. It is a job too.
	mount func() error
}

func (r *remains) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	var layer openedLayer
	_ = r.outside(func() error { // a failure is left to layer.mount
		layer = r.open(n)
		return nil
	})
	merged := func() (*os.Root, error) {
		if err := r.outside(layer.mount); err != nil {
			return nil, err
		}
		return r.openRoot(mergedOf(n))
	}
	return r.walk(ctx, n, layer.lowers, merged, w)
}

func (r *remains) open(n int) openedLayer {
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

// unjournalledRemains are the first release's overlays, whose upper directories hold all the changes.
type unjournalledRemains struct{ *layers }

func (r unjournalledRemains) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	upper, err := r.openRoot(upperOf(n))
	if err != nil {
		return err
	}
	defer upper.Close()
	return (&tree.Walker{Upper: true}).Walk(ctx, upper, w)
}
