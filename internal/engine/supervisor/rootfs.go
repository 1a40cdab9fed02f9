//go:build linux

package supervisor

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/store/tree"
)

const (
	// changesDir, in the stage, holds the upper directories. The plan's Disk or Upper is mounted there.
	changesDir = "changes"
	// mountPointsDir takes the place of changesDir for a root in which only the runtime makes anything.
	mountPointsDir = "mountpoints"
	// nobody is an id that owns nothing in an id-mapped mount, so it has only the rights of "others" there.
	nobody = 65534
)

// readOnly holds the mount attributes of a read-only bind.
var readOnly = uint64(unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NODEV)

// mountRootfs mounts the guest's root at [Rootfs], and the plan's HostDirs in it.
func (s *supervisor) mountRootfs() error {
	lowers, base, err := s.topLayers()
	if err != nil {
		return err
	}
	for i, layer := range s.Layers {
		// The lowest layer has nothing to hide, and may be a user's own directory.
		names, err := s.bindLayer(layer, i < len(s.Layers)-1)
		if err != nil {
			return err
		}
		lowers = append(lowers, names...)
	}
	attributesFrom := ""
	if len(base) > 0 {
		attributesFrom = base[len(base)-1]
	}
	if err := os.Mkdir(Rootfs, 0o755); err != nil {
		return err
	}
	if err := s.mountOverlay(s.rootOverlay("/", lowers, attributesFrom)); err != nil {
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

// topLayers makes the lower layers that lie over the image's, and returns their names, topmost first. base is the part
// of lowers that belongs to the plan's Base.
func (s *supervisor) topLayers() (lowers, base []string, err error) {
	if s.MarkTmp {
		marker, err := s.tmpMarkerLayer()
		if err != nil {
			return nil, nil, err
		}
		lowers = append(lowers, marker)
	}
	if s.Base != "" {
		if base, err = s.bindLayer(s.Base, true); err != nil {
			return nil, nil, err
		}
		lowers = append(lowers, base...)
	}
	standard := s.newName("l")
	if err := stub.Write(standard, s.FirstID); err != nil {
		return nil, nil, err
	}
	return append(lowers, standard), base, nil
}

// tmpMarkerLayer makes a lower layer that holds only [TmpMarker], and returns its name.
func (s *supervisor) tmpMarkerLayer() (string, error) {
	layer := s.newName("l")
	if err := s.mkdir(layer, 0o755); err != nil {
		return "", err
	}
	if err := s.mkdir(layer+filepath.Dir(TmpMarker), 0o777|os.ModeSticky); err != nil {
		return "", err
	}
	if err := os.WriteFile(layer+TmpMarker, nil, 0o644); err != nil {
		return "", err
	}
	return layer, os.Chown(layer+TmpMarker, s.FirstID, s.FirstID)
}

// mountChanges mounts the plan's Disk or Upper at changesDir. For a runtime that keeps the root, it also makes
// [Scratch].
func (s *supervisor) mountChanges() (err error) {
	if s.Disk != "" {
		err = s.mountDisk(changesDir)
	} else {
		err = bind(s.Upper, changesDir, bindOptions{})
	}
	if err != nil || !s.RuntimeKeepsRoot || s.OnlyChanges {
		return err
	}
	scratch := filepath.Join(changesDir, "scratch")
	if err := os.Mkdir(mountPointsDir, 0o755); err != nil {
		return err
	}
	if err := os.Mkdir(scratch, 0o700); err != nil {
		return err
	}
	return bind(scratch, Scratch, bindOptions{})
}

// rootUpper returns the name of the upper directory for the overlay at a directory of the guest's root.
func rootUpper(at string) string {
	return "root" + strings.ReplaceAll(strings.TrimSuffix(at, "/"), "/", "-")
}

// rootOverlay describes the overlay at a directory of the guest's root.
func (s *supervisor) rootOverlay(at string, lowers []string, attributesFrom string) *overlay {
	o := &overlay{
		name: rootUpper(at), parent: changesDir, target: filepath.Join(Rootfs, at),
		lowers: lowers, attributesFrom: attributesFrom,
	}
	if s.RuntimeKeepsRoot {
		o.parent = mountPointsDir
		o.isVolatile = true
		return o
	}
	o.isTrusted = s.Trusted
	o.isVolatile = s.VolatileRoot
	return o
}

// bindLayer binds a layer read-only on the stage, and returns the names to use as lower directories, topmost first. A
// layer that can hide files of lower ones may need a cover above it. See [tree.TrustMarks].
func (s *supervisor) bindLayer(layer string, canHide bool) (names []string, _ error) {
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
		if err := bind(dir, name, bindOptions{attributes: readOnly, idMap: s.idMap}); err != nil {
			return nil, err
		}
		names = append(names, name)
	}
	return names, nil
}
