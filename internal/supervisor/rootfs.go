//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/stub"
)

const (
	changes = "changes"
	// nobody owns nothing in a shifted mount, so it has only everybody's rights there.
	nobody = 65534
)

var readOnly = uint64(unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NODEV)

func (s *stage) mountRootfs() error {
	var markers []string
	if s.MarkTmp {
		markers = append(markers, TmpMarker)
	}
	lowers := []string{s.newName("l")}
	if err := stub.Write(lowers[0], s.FirstID, markers...); err != nil {
		return err
	}
	for _, layer := range s.Layers {
		name := s.newName("l")
		if err := bind(layer, name, bindOptions{attributes: readOnly, shift: s.shift}); err != nil {
			return err
		}
		lowers = append(lowers, name)
	}
	if err := os.Mkdir(Rootfs, 0o755); err != nil {
		return err
	}
	if err := s.overlay("/", lowers); err != nil {
		return err
	}
	for _, dir := range s.HostDirs {
		if err := s.mountHostDir(dir); err != nil {
			return fmt.Errorf("show the host's %s: %w", dir.Path, err)
		}
	}
	return nil
}

func (s *stage) mountChanges() error {
	switch {
	case s.Disk != "":
		return s.mountDisk(changes)
	case s.Upper != "":
		return bind(s.Upper, changes, bindOptions{})
	default:
		// The runtime makes mount points in the root.
		return errors.Join(os.Mkdir(changes, 0o755), bind(s.Scratch, Scratch, bindOptions{}))
	}
}

// overlay makes the guest's directory at a copy-on-write view of lowers.
func (s *stage) overlay(at string, lowers []string) error {
	name := "root" + strings.ReplaceAll(strings.TrimSuffix(at, "/"), "/", "-")
	upper, work := filepath.Join(changes, name), filepath.Join(changes, name+".work")
	if err := errors.Join(s.mkdir(upper, 0o755), s.mkdir(work, 0o700)); err != nil {
		return err
	}
	// These keep each change whole in the upper directory, whatever the kernel's defaults.
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,index=off,metacopy=off,volatile", strings.Join(lowers, ":"), upper, work)
	if s.FirstID == 0 {
		options += ",userxattr"
	} else {
		options += ",redirect_dir=off"
	}
	return mount("overlay", filepath.Join(Rootfs, at), "overlay", unix.MS_NODEV, options)
}

func (s *stage) mountHostDir(dir HostDir) error {
	mask, err := s.maskLayer(dir.Hidden)
	if err != nil {
		return err
	}
	if s.shift != nil {
		public, err := s.publicView(dir.Path, mask)
		if err == nil {
			err = s.overlay(dir.Path, []string{public})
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
	return s.overlay(dir.Path, []string{mask, lower})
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
