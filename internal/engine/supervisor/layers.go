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

// A Shown is a host path that appears in the plan's ShowAt, at the start or later.
type Shown struct {
	Name, Path string
	Writable   bool
	// Shifted gives its files to the guest's ids.
	Shifted bool
}

// A Mount is one of a guest's layers.
type Mount struct {
	Layer int
	provider.Mount
	// Slot, if set, is its name in the plan's ShowAt, from which the guest binds it into place itself.
	Slot int
}

// MountSource is where the runtime finds a layer that is in the plan.
func MountSource(layer int) string { return fmt.Sprint(Stage, "/mount", layer) }

// prepareShowing makes a mount that passes later ones on to the runtime's copies of it.
func (s *stage) prepareShowing() error {
	if s.ShowAt == "" {
		return nil
	}
	err := errors.Join(os.MkdirAll(s.ShowAt, 0o755), mount("tmpfs", s.ShowAt, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"),
		mount("", s.ShowAt, "", unix.MS_SHARED, ""))
	for _, shown := range s.Shown {
		err = errors.Join(err, s.show(shown))
	}
	return err
}

func (s *stage) show(shown Shown) error {
	return s.showAt(filepath.Join(s.ShowAt, shown.Name), shown)
}

func (s *stage) showAt(target string, shown Shown) error {
	opts := bindOptions{attributes: readOnly}
	if shown.Writable {
		opts.attributes = unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC
	}
	if shown.Shifted {
		opts.shift = s.shift
	}
	source, err := s.openUnderStage(shown.Path)
	if err != nil {
		return err
	}
	defer source.Close()
	_ = unix.Unmount(target, unix.MNT_DETACH) // what was there before, if anything
	os.Remove(target)
	return bindFile(source, target, opts)
}

// openUnderStage also reaches what the stage covers, which is where memory is kept.
func (s *stage) openUnderStage(path string) (*os.File, error) {
	if rel, err := filepath.Rel(Stage, path); err == nil && filepath.IsLocal(rel) {
		return openPathAt(int(s.covered.Fd()), rel)
	}
	return openPath(path)
}

func upperOf(layer int) string { return fmt.Sprint("mount", layer) }

func (s *stage) mountLayer(m Mount) error {
	lower := s.newName("l")
	if err := bind(m.Tree, lower, bindOptions{attributes: readOnly, shift: s.shift}); err != nil {
		return err
	}
	source := MountSource(m.Layer)
	if err := os.Mkdir(source, 0o755); err != nil {
		return err
	}
	err := s.mountOverlay(&overlay{
		name: upperOf(m.Layer), parent: changes, target: source, lowers: []string{lower}, model: lower, isTrusted: s.Trusted,
	})
	if err != nil || m.Slot == 0 || s.OnlyChanges {
		return err
	}
	return bind(source, filepath.Join(s.ShowAt, strconv.Itoa(m.Slot)), bindOptions{})
}

func (s *stage) mountLayers() (err error) {
	for _, m := range s.Mounts {
		err = errors.Join(err, s.mountLayer(m))
	}
	return err
}

// mountLater adds a layer to a guest that is running.
func (s *stage) mountLater(m Mount) error {
	source, upper := MountSource(m.Layer), filepath.Join(changes, upperOf(m.Layer))
	_ = unix.Unmount(source, unix.MNT_DETACH) // an attempt that failed may have left these
	if err := errors.Join(os.RemoveAll(source), os.RemoveAll(upper), os.RemoveAll(upper+workSuffix)); err != nil {
		return err
	}
	if err := s.mountLayer(m); err != nil || m.Slot != 0 {
		return err
	}
	return moveIntoGuest(source, m.Guest)
}

// moveIntoGuest finds the target from inside the guest's namespace, so that no link leads out.
func moveIntoGuest(source, guestPath string) error {
	layer, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(layer)
	pid, err := guestPID()
	if err != nil {
		return err
	}
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return err
	}
	defer namespace.Close()
	return onSpareThread(func() error {
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return err
		}
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS); err != nil {
			return err
		}
		target, err := unix.Openat2(unix.AT_FDCWD, guestPath, &unix.OpenHow{
			Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS,
		})
		if err != nil {
			return err
		}
		defer unix.Close(target)
		return unix.MoveMount(layer, "", target, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
	})
}
