//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// A Mount is a layer of the guest other than its root: an overlay on a tree of the host. Layers count from 1.
type Mount struct {
	Layer int
	provider.Mount
	// Slot, if set, is the layer's name in the plan's ShowAt. The guest then binds the layer into place itself.
	Slot int
}

// MountSource returns the path at which the runtime finds the overlay of a [Mount].
func MountSource(layer int) string { return fmt.Sprint(Stage, "/mount", layer) }

// mountUpper returns the name of the upper directory of a [Mount].
func mountUpper(layer int) string { return fmt.Sprint("mount", layer) }

// mountLayer mounts the overlay of m at its [MountSource], and in its slot if it has one.
func (s *supervisor) mountLayer(m Mount) error {
	lower := s.newName("l")
	if err := bind(m.Tree, lower, bindOptions{attributes: readOnly, idMap: s.idMap}); err != nil {
		return err
	}
	source := MountSource(m.Layer)
	if err := os.Mkdir(source, 0o755); err != nil {
		return err
	}
	err := s.mountOverlay(&overlay{
		name: mountUpper(m.Layer), parent: changesDir, target: source,
		lowers: []string{lower}, attributesFrom: lower, isTrusted: s.Trusted,
	})
	if err != nil || m.Slot == 0 || s.OnlyChanges {
		return err
	}
	return bind(source, filepath.Join(s.ShowAt, strconv.Itoa(m.Slot)), bindOptions{})
}

// mountLayers mounts all the plan's Mounts. It goes on after a failure, so that a salvage can read the other layers.
func (s *supervisor) mountLayers() (err error) {
	for _, m := range s.Mounts {
		err = errors.Join(err, s.mountLayer(m))
	}
	return err
}

// mountWhileRunning adds a layer to a guest that is running.
func (s *supervisor) mountWhileRunning(m Mount) error {
	source := MountSource(m.Layer)
	upper := filepath.Join(changesDir, mountUpper(m.Layer))
	// An earlier attempt that failed may have left the mount and its directories.
	_ = unix.Unmount(source, unix.MNT_DETACH)
	for _, dir := range []string{source, upper, upper + workSuffix} {
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
	}
	if err := s.mountLayer(m); err != nil || m.Slot != 0 {
		return err
	}
	return moveIntoGuest(source, m.Guest)
}

// moveIntoGuest mounts a copy of source at guestPath, in a guest that shares the host's kernel. It resolves guestPath
// inside the guest's mount namespace, so that no link can lead out.
func moveIntoGuest(source, guestPath string) error {
	layer, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(layer)
	move := func() error {
		target, err := unix.Openat2(unix.AT_FDCWD, guestPath, &unix.OpenHow{
			Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS,
		})
		if err != nil {
			return err
		}
		defer unix.Close(target)
		return unix.MoveMount(layer, "", target, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
	}
	return inGuest(move, "mnt")
}
