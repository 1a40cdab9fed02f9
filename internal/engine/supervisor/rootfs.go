//go:build linux

package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/store/tree"
)

const (
	changes = "changes"
	// mountPoints takes the place of changes for a root in which only the runtime makes anything.
	mountPoints = "mountpoints"
	// nobody owns nothing in a shifted mount, so it has only everybody's rights there.
	nobody = 65534
)

var readOnly = uint64(unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NODEV)

func (s *stage) mountRootfs() error {
	lowers, base, err := s.ownLayers()
	if err != nil {
		return err
	}
	for i, layer := range s.Layers {
		// The lowest has nothing to hide, and may be a user's own directory.
		names, err := s.bindLayer(layer, i < len(s.Layers)-1)
		if err != nil {
			return err
		}
		lowers = append(lowers, names...)
	}
	model := ""
	if len(base) > 0 {
		model = base[len(base)-1]
	}
	if err := os.Mkdir(Rootfs, 0o755); err != nil {
		return err
	}
	if err := s.mountOverlay(s.rootOverlay("/", lowers, model)); err != nil {
		return err
	}
	for _, dir := range s.HostDirs {
		if err := s.mountHostDir(dir, base); err != nil {
			return fmt.Errorf("show the host's %s: %w", dir.Path, err)
		}
	}
	if s.ForCRIU {
		return bind(Rootfs, BareRoot, bindOptions{})
	}
	return nil
}

// ownLayers returns those that lie over the image's, and which of them are the base and its cover.
func (s *stage) ownLayers() (lowers, base []string, err error) {
	if s.MarkTmp {
		marked := s.newName("l")
		err = errors.Join(s.mkdir(marked, 0o755), s.mkdir(marked+filepath.Dir(TmpMarker), 0o777|os.ModeSticky), os.WriteFile(marked+TmpMarker, nil, 0o644))
		err, lowers = errors.Join(err, os.Chown(marked+TmpMarker, s.FirstID, s.FirstID)), append(lowers, marked)
	}
	if s.Base != "" {
		var bindErr error
		base, bindErr = s.bindLayer(s.Base, true)
		err, lowers = errors.Join(err, bindErr), append(lowers, base...)
	}
	standard := s.newName("l")
	return append(lowers, standard), base, errors.Join(err, stub.Write(standard, s.FirstID))
}

func (s *stage) mountChanges() (err error) {
	if s.Disk != "" {
		err = s.mountDisk(changes)
	} else {
		err = bind(s.Upper, changes, bindOptions{})
	}
	if err != nil || !s.RuntimeKeepsRoot || s.OnlyChanges {
		return err
	}
	scratch := filepath.Join(changes, "scratch")
	return errors.Join(os.Mkdir(mountPoints, 0o755), os.Mkdir(scratch, 0o700), bind(scratch, Scratch, bindOptions{}))
}

func rootUpper(at string) string {
	return "root" + strings.ReplaceAll(strings.TrimSuffix(at, "/"), "/", "-")
}

// rootOverlay describes the overlay at a directory of the guest's root.
func (s *stage) rootOverlay(at string, lowers []string, model string) *overlay {
	o := &overlay{name: rootUpper(at), parent: changes, target: filepath.Join(Rootfs, at), lowers: lowers, model: model}
	if s.RuntimeKeepsRoot {
		o.parent, o.isVolatile = mountPoints, true
		return o
	}
	o.isTrusted, o.isVolatile = s.Trusted, s.VolatileRoot
	return o
}

// bindLayer returns a layer's name on the stage, after that of its cover if it has one. See [tree.TrustMarks].
func (s *stage) bindLayer(layer string, canHide bool) (names []string, _ error) {
	dirs := []string{layer}
	if canHide && s.Trusted && !s.RuntimeKeepsRoot {
		cover, err := tree.TrustMarks(context.Background(), layer)
		if err != nil {
			return nil, fmt.Errorf("prepare the layer %s: %w", layer, err)
		}
		if cover != "" {
			dirs = []string{cover, layer}
		}
	}
	for _, dir := range dirs {
		name := s.newName("l")
		if err := bind(dir, name, bindOptions{attributes: readOnly, shift: s.shift}); err != nil {
			return nil, err
		}
		names = append(names, name)
	}
	return names, nil
}

func (s *stage) mountHostDir(dir HostDir, base []string) error {
	var changed []string
	model := ""
	for _, layer := range base {
		info, err := os.Lstat(layer + dir.Path)
		if err != nil {
			continue
		}
		if _, err := unix.Lgetxattr(layer+dir.Path, tree.OpaqueMark, nil); err == nil || !info.IsDir() {
			return nil // the base has put something else in its place
		}
		model = layer + dir.Path
		changed = append(changed, model)
	}
	s.ownOverlays = append(s.ownOverlays, dir.Path)
	over := func(lowers ...string) *overlay {
		return s.rootOverlay(dir.Path, slices.Concat(changed, lowers), model)
	}
	mask, err := s.maskLayer(dir.Hidden)
	if err != nil {
		return err
	}
	if s.shift != nil {
		public, err := s.publicView(dir.Path, mask)
		if err == nil {
			err = s.mountOverlay(over(public))
		}
		if !errors.Is(err, errCannotShift) {
			return err
		}
	}
	// The guest has no capability over files whose owners it does not know.
	lower := s.newName("l")
	if err := bind(dir.Path, lower, bindOptions{attributes: readOnly}); err != nil {
		return err
	}
	if s.OwnerMarks && !s.RuntimeKeepsRoot && dir.Path == "/usr" {
		if err := takeOverDirs(mask, lower, "local"); err != nil {
			return err
		}
	}
	unshifted := over(mask, lower)
	unshifted.isPrivate = true
	return s.mountOverlay(unshifted)
}

// publicView gives a host directory to the guest's root, who may then change its
// own copy, but still read only what everybody may. Overlayfs checks each access
// against its mounter too, and that is nobody.
func (s *stage) publicView(dir, mask string) (string, error) {
	shifted, view := s.newName("l"), s.newName("l")
	if err := bind(dir, shifted, bindOptions{attributes: readOnly, shift: s.shift}); err != nil {
		return "", err
	}
	if err := os.Mkdir(view, 0o755); err != nil {
		return "", err
	}
	return view, onSpareThread(func() error {
		if err := errors.Join(unix.Setgroups(nil), unix.Setfsgid(nobody), unix.Setfsuid(nobody)); err != nil {
			return err
		}
		if now, _ := unix.SetfsuidRetUid(-1); now != nobody { // setfsuid reports no failure
			return errors.New("cannot give up root's access to files")
		}
		return mount("overlay", view, "overlay", unix.MS_RDONLY|unix.MS_NODEV, "lowerdir="+mask+":"+shifted)
	})
}

func (s *stage) maskLayer(hidden []string) (string, error) {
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

func (s *stage) hide(dir string, elements []string) error {
	path := filepath.Join(dir, elements[0])
	if len(elements) == 1 {
		return errors.Join(os.RemoveAll(path), unix.Mknod(path, unix.S_IFCHR, 0))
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
