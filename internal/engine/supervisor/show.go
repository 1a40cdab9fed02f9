//go:build linux

package supervisor

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A Shown is a host path that is bound under Name in the plan's ShowAt, at the start or later.
type Shown struct {
	Name, Path string
	Writable   bool
	// Shifted maps the owners of the files to the guest's ids.
	Shifted bool
}

// mountShowDir mounts the plan's ShowAt, and binds the plan's Shown in it. The mount is shared, so that later binds
// also reach the runtime's copies of it.
func (s *supervisor) mountShowDir() error {
	if s.ShowAt == "" {
		return nil
	}
	if err := os.MkdirAll(s.ShowAt, 0o755); err != nil {
		return err
	}
	// It has room only for mount points, since the guest of a host that is not root owns it.
	const options = "mode=755,size=4k,nr_inodes=1024"
	if err := mount("tmpfs", s.ShowAt, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return err
	}
	if err := mount("", s.ShowAt, "", unix.MS_SHARED, ""); err != nil {
		return err
	}
	for _, shown := range s.Shown {
		if err := s.show(shown); err != nil {
			return err
		}
	}
	return nil
}

// show binds a host path in the plan's ShowAt.
func (s *supervisor) show(shown Shown) error {
	return s.showAt(filepath.Join(s.ShowAt, shown.Name), shown)
}

// showAt binds a host path at target, in place of whatever was there.
func (s *supervisor) showAt(target string, shown Shown) error {
	opts := bindOptions{attributes: readOnly}
	if shown.Writable {
		opts.attributes = unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC
	}
	if shown.Shifted {
		opts.idMap = s.idMap
	}
	source, err := s.openUnderStage(shown.Path)
	if err != nil {
		return err
	}
	defer source.Close()
	_ = unix.Unmount(target, unix.MNT_DETACH) // an earlier request may have shown something under this name
	os.Remove(target)
	return bindFile(source, target, opts)
}

// openUnderStage opens a host path, even one in the host's /dev/shm, which the stage covers. Checkpoints are kept
// there.
func (s *supervisor) openUnderStage(path string) (*os.File, error) {
	if rel, err := filepath.Rel(Stage, path); err == nil && filepath.IsLocal(rel) {
		return openPathAt(int(s.coveredStage.Fd()), rel)
	}
	return openPath(path)
}
