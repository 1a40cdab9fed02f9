//go:build linux

package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/intercept"
)

const cgroupFS = "/sys/fs/cgroup"

// A stage is a plan being carried out. Its working directory is [Stage].
type stage struct {
	Plan
	// shift is a user namespace that maps an image's ids to the guest's, or nil.
	shift   *os.File
	cgroups []*os.File
	disk    atomic.Pointer[mountedDisk]
	// hasDiskFailed is set once a sync has reported a failed write.
	hasDiskFailed atomic.Bool
	// made numbers the directories in the stage.
	made int
	// covered is the host's directory under the stage.
	covered *os.File
	// ownOverlays are the guest's directories that are not in the root's overlay.
	ownOverlays []string
	// overlays holds those that are mounted, by name.
	overlays map[string]*overlay
	// remountErr is why an OnlyChanges supervisor could not mount them.
	remountErr error
	// interceptor is nil unless the plan has an Intercept.
	interceptor *intercept.Server
	// ended gets each reason for the supervisor to end. It acts on the first.
	ended chan error

	// busy lets one request be carried out at a time.
	busy sync.Mutex
	// helper is the process of a request. It needs the reaping lock.
	helper      int
	helperEnded chan unix.WaitStatus
}

func (s *stage) enter() (err error) {
	if err := mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return err
	}
	if err := mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	if s.covered, err = os.Open(Stage); err != nil {
		return err
	}
	if err := errors.Join(mount("tmpfs", Stage, "tmpfs", unix.MS_NOSUID, "mode=755"), os.Chdir(Stage)); err != nil {
		return err
	}
	return s.takeCgroups()
}

func (s *stage) build() error {
	// Both of these mostly wait for the kernel.
	mounted := make(chan error, 1)
	go func() { mounted <- s.mountChanges() }()
	if err := errors.Join(s.makeShift(), <-mounted); err != nil {
		return err
	}
	if err := s.prepareIntercepting(); err != nil {
		return err
	}
	for _, step := range []func() error{s.expose, s.stageTUN, s.mountRootfs, s.mountBinds, s.prepareShowing, s.mountLayers} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (s *stage) makeShift() (err error) {
	if s.FirstID != 0 {
		ids := idRange(0, s.FirstID, IDs)
		s.shift, err = userNamespace(ids, ids)
	}
	return err
}

// takeCgroups opens the way into the sandbox's cgroups, and then makes them all
// read-only here, so that the runtime cannot make any of its own.
func (s *stage) takeCgroups() error {
	var paths []string
	for _, dir := range s.Cgroups {
		staged := s.newName("cgroup")
		if err := bind(dir, staged, bindOptions{}); err != nil {
			return err
		}
		paths = append(paths, staged)
	}
	for _, path := range paths {
		flag := os.O_RDONLY
		if !s.CgroupUnified {
			path, flag = filepath.Join(path, "tasks"), os.O_WRONLY
		}
		file, err := os.OpenFile(path, flag, 0)
		if err != nil {
			return err
		}
		s.cgroups = append(s.cgroups, file)
	}
	err := unix.MountSetattr(unix.AT_FDCWD, cgroupFS, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) { // not a mount point, or absent
		return fmt.Errorf("make %s read-only: %w", cgroupFS, err)
	}
	return nil
}

func (s *stage) expose() error {
	if err := bind(cmp.Or(s.GuestAgent, s.Agent), Agent, bindOptions{attributes: unix.MOUNT_ATTR_RDONLY}); err != nil {
		return err
	}
	if s.ForCRIU {
		if err := bind(s.Agent, Self, bindOptions{attributes: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return err
		}
	}
	if s.Memory != "" {
		if err := s.showAt(Memory, Shown{Path: s.Memory}); err != nil {
			return err
		}
	}
	for name, path := range s.Expose {
		if err := bind(path, name, bindOptions{attributes: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return err
		}
	}
	return nil
}

func (s *stage) stageTUN() error {
	const major, minor = 10, 200
	switch {
	case !s.StageTUN:
		return nil
	case s.FirstID == 0:
		return bind(TUN, StagedTUN, bindOptions{})
	}
	return errors.Join(unix.Mknod(StagedTUN, unix.S_IFCHR, int(unix.Mkdev(major, minor))), os.Chmod(StagedTUN, 0o666))
}

// newName is short, since all of an overlay's options must fit in one page.
func (s *stage) newName(kind string) string {
	s.made++
	return fmt.Sprint(kind, s.made)
}

// mkdir makes a directory of the guest's root.
func (s *stage) mkdir(dir string, mode os.FileMode) error {
	return errors.Join(os.Mkdir(dir, 0o700), os.Chown(dir, s.FirstID, s.FirstID), os.Chmod(dir, mode))
}
