//go:build linux

package supervisor

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
)

// copyDirsToMask repeats in mask the directories of lower that are under top. An overlay without root cannot copy up
// another user's directory, so the guest could otherwise install nothing there. The guest can read no more than
// before, since the overlay checks each access to lower too.
func copyDirsToMask(mask, lower, top string) error {
	if info, err := os.Lstat(filepath.Join(lower, top)); err != nil || !info.IsDir() {
		return nil //nolint:nilerr // the host has no such directory
	}
	var copied []string
	err := fs.WalkDir(os.DirFS(lower), top, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return nil //nolint:nilerr // what cannot be read is left as it is
		}
		if info, err := os.Lstat(filepath.Join(mask, name)); err == nil && !info.IsDir() {
			return fs.SkipDir // the mask hides this directory
		}
		copied = append(copied, name)
		return os.MkdirAll(filepath.Join(mask, name), 0o755)
	})
	if err != nil {
		return err
	}
	for _, name := range copied {
		info, err := os.Lstat(filepath.Join(lower, name))
		if err != nil {
			continue // the host has removed the directory
		}
		dir := filepath.Join(mask, name)
		if err := os.Chmod(dir, info.Mode()); err != nil {
			return err
		}
		if err := os.Chtimes(dir, info.ModTime(), info.ModTime()); err != nil {
			return err
		}
	}
	return nil
}

// mountHostDir mounts an overlay of a host directory in the guest's root. base lists the lower directories of the
// plan's Base, whose changes under that directory lie on top.
func (s *supervisor) mountHostDir(dir HostDir, base []string) error {
	var changed []string
	attributesFrom := ""
	for _, layer := range base {
		info, err := os.Lstat(layer + dir.Path)
		if err != nil {
			continue
		}
		if _, err := unix.Lgetxattr(layer+dir.Path, tree.OpaqueMark, nil); err == nil || !info.IsDir() {
			return nil // the base has put something else in its place
		}
		attributesFrom = layer + dir.Path
		changed = append(changed, attributesFrom)
	}
	s.hostDirOverlays = append(s.hostDirOverlays, dir.Path)
	overlayOn := func(lowers ...string) *overlay {
		return s.rootOverlay(dir.Path, slices.Concat(changed, lowers), attributesFrom)
	}
	mask, err := s.maskLayer(dir.Hidden)
	if err != nil {
		return err
	}
	if s.idMap != nil {
		mountMapped := func() error {
			public, err := s.worldReadableView(dir.Path, mask)
			if err != nil {
				return err
			}
			return s.mountOverlay(overlayOn(public))
		}
		if err := mountMapped(); !errors.Is(err, errCannotIDMap) {
			return err
		}
	}
	// Without an id map the files keep the host's owners, over whom the guest has no capability.
	lower := s.newName("l")
	if err := bind(dir.Path, lower, bindOptions{attributes: readOnly}); err != nil {
		return err
	}
	if s.OwnerMarks && !s.RuntimeKeepsRoot && dir.Path == "/usr" {
		if err := copyDirsToMask(mask, lower, "local"); err != nil {
			return err
		}
	}
	unmapped := overlayOn(mask, lower)
	unmapped.isPrivate = true
	return s.mountOverlay(unmapped)
}

// worldReadableView returns a view of a host directory that belongs to the guest's root, who may then change its own
// copy but still read only what every user may. That works because overlayfs also checks each access against the user
// who mounted it, and nobody mounts this view.
func (s *supervisor) worldReadableView(dir, mask string) (string, error) {
	mapped := s.newName("l")
	view := s.newName("l")
	if err := bind(dir, mapped, bindOptions{attributes: readOnly, idMap: s.idMap}); err != nil {
		return "", err
	}
	if err := os.Mkdir(view, 0o755); err != nil {
		return "", err
	}
	return view, onDisposableThread(func() error {
		if err := accessFilesAsNobody(); err != nil {
			return err
		}
		return mount("overlay", view, "overlay", unix.MS_RDONLY|unix.MS_NODEV, "lowerdir="+mask+":"+mapped)
	})
}

// accessFilesAsNobody makes the calling thread use nobody's rights to files. It cannot be undone.
func accessFilesAsNobody() error {
	if err := unix.Setgroups(nil); err != nil {
		return err
	}
	if err := unix.Setfsgid(nobody); err != nil {
		return err
	}
	if err := unix.Setfsuid(nobody); err != nil {
		return err
	}
	if now, _ := unix.SetfsuidRetUid(-1); now != nobody { // setfsuid reports no failure
		return errors.New("cannot give up root's access to files")
	}
	return nil
}

// maskLayer makes a lower layer that has a whiteout for each hidden path, and returns its name.
func (s *supervisor) maskLayer(hidden []string) (string, error) {
	mask := s.newName("l")
	if err := s.mkdir(mask, 0o755); err != nil {
		return "", err
	}
	for _, name := range hidden {
		if err := s.hide(mask, strings.Split(name, "/")); err != nil {
			return "", err
		}
	}
	return mask, nil
}

// hide makes a whiteout under dir, at the path that has the given elements.
func (s *supervisor) hide(dir string, elements []string) error {
	path := filepath.Join(dir, elements[0])
	if len(elements) == 1 {
		if err := os.RemoveAll(path); err != nil {
			return err
		}
		return unix.Mknod(path, unix.S_IFCHR, 0) // the device 0:0 is overlayfs's whiteout
	}
	info, err := os.Lstat(path)
	if err == nil && !info.IsDir() {
		return nil // hidden with its parent
	}
	if err != nil {
		if err := s.mkdir(path, 0o755); err != nil {
			return err
		}
	}
	return s.hide(path, elements[1:])
}
