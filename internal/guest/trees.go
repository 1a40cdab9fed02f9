//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// Layers are the overlays of a guest that mounts its own.
type Layers interface {
	Mount(n int, at string) error
	// Changes writes what the guest has changed in layer n.
	Changes(ctx context.Context, n int, w provider.TreeWriter) error
}

func (g *guest) Walk(ctx context.Context, walk wire.Walk, w provider.TreeWriter) error {
	walker := tree.Walker{Skip: func(path string) bool { return slices.Contains(walk.Skip, path) }}
	walker.FindHoles = walk.FindHoles
	return walker.WalkDir(ctx, walk.Dir, w)
}

func (g *guest) Copy(ctx context.Context, n int, at string, write func(provider.TreeWriter) error) error {
	if g.opts.Copies == nil {
		return errors.ErrUnsupported
	}
	return g.opts.Copies.Copy(ctx, n, at, write)
}

func (g *guest) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	switch {
	case g.opts.Copies != nil:
		return g.opts.Copies.Changes(ctx, n, w)
	case g.opts.Layers == nil:
		return errors.ErrUnsupported
	}
	return g.opts.Layers.Changes(ctx, n, w)
}

// Mount otherwise finds the layer in one of the host's slots, or else in the root's own overlay, where
// the host has put it under another mount. There it can be reached through a bind of the root alone.
func (g *guest) Mount(n int, at string) error {
	if g.opts.Layers != nil {
		return g.opts.Layers.Mount(n, at)
	}
	if n >= stub.FirstSlot {
		return unix.Mount(fmt.Sprint(stub.Slots, "/", n), at, "", unix.MS_BIND, "")
	}
	bare, err := os.MkdirTemp("/dev", ".sandbox-")
	if err != nil {
		return err
	}
	defer os.Remove(bare)
	if err := unix.Mount("/", bare, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	err = unix.Mount(fmt.Sprint(bare, stub.Covered, "/", n), at, "", unix.MS_BIND, "")
	return errors.Join(err, unix.Unmount(bare, unix.MNT_DETACH))
}

// Chown passes over what an overlay cannot copy up, such as a FIFO.
func (*guest) Chown(owners []wire.Owner) error {
	// gVisor counts a copy-up as a change to each directory on the way.
	times := map[string]time.Time{}
	for _, o := range owners {
		for dir := path.Dir(o.Path); times[dir].IsZero(); dir = path.Dir(dir) {
			info, err := os.Stat(dir)
			if err != nil {
				return err
			}
			times[dir] = info.ModTime()
		}
	}
	defer func() {
		for dir, modified := range times {
			_ = os.Chtimes(dir, time.Time{}, modified) // one above the tree may be read-only
		}
	}()
	for _, o := range owners {
		err := os.Lchown(o.Path, int(o.UID), int(o.GID))
		if err == nil && o.Mode&(fs.ModeSetuid|fs.ModeSetgid) != 0 {
			err = os.Chmod(o.Path, o.Mode)
		}
		if err != nil && o.Mode.Type()&^(fs.ModeDir|fs.ModeSymlink) == 0 {
			return err
		}
	}
	return nil
}
