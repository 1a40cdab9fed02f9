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
	// Mount mounts layer n, whose disk the host has supplied, at the directory at.
	Mount(n int, at string) error
	// Changes writes what the guest has changed in layer n.
	Changes(ctx context.Context, n int, w provider.TreeWriter) error
}

// Walk writes a directory of the guest, with all that is below it.
func (a *agent) Walk(ctx context.Context, walk wire.Walk, w provider.TreeWriter) error {
	walker := tree.Walker{Skip: func(path string) bool { return slices.Contains(walk.Skip, path) }}
	walker.FindHoles = walk.FindHoles
	return walker.WalkDir(ctx, walk.Dir, w)
}

// Copy makes layer n out of the tree that write sends, in a guest that cannot mount.
func (a *agent) Copy(ctx context.Context, n int, at string, write func(provider.TreeWriter) error) error {
	if a.opts.Copies == nil {
		return errors.ErrUnsupported
	}
	return a.opts.Copies.Copy(ctx, n, at, write)
}

// Changes writes what the guest has changed in layer n. It is unsupported where the host holds the layers.
func (a *agent) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	switch {
	case a.opts.Copies != nil:
		return a.opts.Copies.Changes(ctx, n, w)
	case a.opts.Layers == nil:
		return errors.ErrUnsupported
	}
	return a.opts.Layers.Changes(ctx, n, w)
}

// Mount puts layer n at the directory at. Unless the guest mounts its own layers, the host has mounted the overlay
// already, and the agent binds it into place.
func (a *agent) Mount(n int, at string) error {
	if a.opts.Layers != nil {
		return a.opts.Layers.Mount(n, at)
	}
	if n >= stub.FirstSlot {
		return unix.Mount(fmt.Sprint(stub.Slots, "/", n), at, "", unix.MS_BIND, "")
	}
	return bindCoveredLayer(n, at)
}

// bindCoveredLayer binds a layer that the host has put in the root's overlay below [stub.HiddenDir]. Another mount
// hides that directory, so the layer is reached through a bind of the root without its submounts.
func bindCoveredLayer(n int, at string) error {
	bareRoot, err := os.MkdirTemp("/dev", ".sandbox-")
	if err != nil {
		return err
	}
	defer os.Remove(bareRoot)
	if err := unix.Mount("/", bareRoot, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	bindErr := unix.Mount(fmt.Sprint(bareRoot, stub.HiddenDir, "/", n), at, "", unix.MS_BIND, "")
	unmountErr := unix.Unmount(bareRoot, unix.MNT_DETACH)
	return errors.Join(bindErr, unmountErr)
}

// Chown sets the owners of files. It ignores a failure on a special file, such as a FIFO, which an overlay cannot
// copy up.
func (*agent) Chown(owners []wire.Owner) error {
	// gVisor counts a copy-up as a change to each directory on the way, so their times are put back afterwards.
	times, err := ancestorTimes(owners)
	if err != nil {
		return err
	}
	defer func() {
		for dir, modified := range times {
			_ = os.Chtimes(dir, time.Time{}, modified) // a directory above the tree may be read-only
		}
	}()
	for _, owner := range owners {
		isSpecial := owner.Mode.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0
		if err := setOwner(owner); err != nil && !isSpecial {
			return err
		}
	}
	return nil
}

// ancestorTimes returns the modification time of each directory above the files.
func ancestorTimes(owners []wire.Owner) (map[string]time.Time, error) {
	times := map[string]time.Time{}
	for _, owner := range owners {
		for dir := path.Dir(owner.Path); times[dir].IsZero(); dir = path.Dir(dir) {
			info, err := os.Stat(dir)
			if err != nil {
				return nil, err
			}
			times[dir] = info.ModTime()
		}
	}
	return times, nil
}

// setOwner changes one file's owner, and puts back the setuid and setgid bits, which that change clears.
func setOwner(owner wire.Owner) error {
	if err := os.Lchown(owner.Path, int(owner.UID), int(owner.GID)); err != nil {
		return err
	}
	if owner.Mode&(fs.ModeSetuid|fs.ModeSetgid) == 0 {
		return nil
	}
	return os.Chmod(owner.Path, owner.Mode)
}
