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
	"github.com/sandbox/sandbox/internal/engine/limiter"
)

const cgroupFS = "/sys/fs/cgroup"

// A supervisor is the state of the process that carries out a plan. Its working directory is [Stage].
type supervisor struct {
	Plan
	// idMap is a user namespace that maps an image's ids to the guest's. It is nil without root.
	idMap *os.File
	// cgroups are the files through which startRuntime enters the sandbox's cgroups.
	cgroups []*os.File
	// coveredStage is the host's directory that the stage is mounted over.
	coveredStage *os.File
	// interceptor is nil unless the plan has an Intercept.
	interceptor *intercept.Server
	runtimePID  int
	// guestStarted is closed once an OCI runtime has started the guest, and has written [PIDFile].
	guestStarted chan struct{}

	// limiter is set once it runs, if the plan has one.
	limiter atomic.Pointer[limiter.Limiter]
	estate  estate

	// disk is set once the plan's Disk is mounted.
	disk atomic.Pointer[mountedDisk]
	// hasDiskFailed is set once a sync has reported a failed write.
	hasDiskFailed atomic.Bool
	// ended gets each reason for the supervisor to end: from the guest, the owner or the interceptor. Run acts on the
	// first.
	ended chan error

	// helperPID is the process of runHelper, or zero. reapMu guards it. helperEnded gets that process's status.
	helperPID   int
	helperEnded chan unix.WaitStatus

	// requestMu is held during the startup and during each request. It guards the fields below it.
	requestMu sync.Mutex
	// nameCount is how many names newName has given out.
	nameCount int
	// hostDirOverlays are the guest's directories that have an overlay of their own, apart from the root's.
	hostDirOverlays []string
	// overlays holds the trusted overlays that are mounted, by name.
	overlays map[string]*overlay
	// remountErr is why an OnlyChanges supervisor could not mount some overlays.
	remountErr error
}

// newSupervisor returns a supervisor that has done nothing yet.
func newSupervisor(plan Plan) *supervisor {
	return &supervisor{
		Plan:         plan,
		guestStarted: make(chan struct{}),
		ended:        make(chan error, 3),
		helperEnded:  make(chan unix.WaitStatus, 1),
		overlays:     map[string]*overlay{},
	}
}

// mountStage keeps this namespace's mounts from reaching the host, mounts /proc and the stage, and opens the cgroups.
func (s *supervisor) mountStage() (err error) {
	if err := mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return err
	}
	if err := mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	if s.coveredStage, err = os.Open(Stage); err != nil {
		return err
	}
	if err := mount("tmpfs", Stage, "tmpfs", unix.MS_NOSUID, "mode=755"); err != nil {
		return err
	}
	if err := os.Chdir(Stage); err != nil {
		return err
	}
	return s.openCgroups()
}

// build makes all the mounts that an OCI runtime needs.
func (s *supervisor) build() error {
	// mountChanges and makeIDMap mostly wait for the kernel, so they run together.
	mounted := make(chan error, 1)
	go func() { mounted <- s.mountChanges() }()
	idMapErr := s.makeIDMap()
	mountErr := <-mounted
	if err := errors.Join(idMapErr, mountErr); err != nil {
		return err
	}
	steps := []func() error{
		s.createInterceptor, s.bindRuntimeFiles, s.stageTUN, s.mountRootfs, s.mountBinds, s.mountShowDir, s.mountLayers,
		s.stageCgroupSources,
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// makeIDMap sets s.idMap, if the guest has ids of its own.
func (s *supervisor) makeIDMap() (err error) {
	if s.FirstID != 0 {
		ids := idRange(0, s.FirstID, IDs)
		s.idMap, err = newUserNamespace(ids, ids)
	}
	return err
}

// openCgroups sets s.cgroups, and then makes every cgroup read-only in this mount namespace, so that the runtime
// cannot make any of its own.
func (s *supervisor) openCgroups() error {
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
			path = filepath.Join(path, "tasks")
			flag = os.O_WRONLY
		}
		file, err := os.OpenFile(path, flag, 0)
		if err != nil {
			return err
		}
		s.cgroups = append(s.cgroups, file)
	}
	attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	err := unix.MountSetattr(unix.AT_FDCWD, cgroupFS, unix.AT_RECURSIVE, attr)
	if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) { // not a mount point, or absent
		return fmt.Errorf("make %s read-only: %w", cgroupFS, err)
	}
	return nil
}

// bindRuntimeFiles binds the agent, the checkpoint to restore and the plan's Expose on the stage.
func (s *supervisor) bindRuntimeFiles() error {
	opts := bindOptions{attributes: unix.MOUNT_ATTR_RDONLY}
	if err := bind(cmp.Or(s.GuestAgent, s.Agent), Agent, opts); err != nil {
		return err
	}
	if s.ForCRIU {
		if err := bind(s.Agent, Self, opts); err != nil {
			return err
		}
	}
	if s.Memory != "" {
		if err := s.showAt(Memory, Shown{Path: s.Memory}); err != nil {
			return err
		}
	}
	for name, path := range s.Expose {
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			return err
		}
		if err := bind(path, name, opts); err != nil {
			return err
		}
	}
	return nil
}

// stageTUN makes [StagedTUN], if the plan asks for it. Without root no device can be made, so the host's is bound.
func (s *supervisor) stageTUN() error {
	const major, minor = 10, 200
	switch {
	case !s.StageTUN:
		return nil
	case s.FirstID == 0:
		return bind(TUN, StagedTUN, bindOptions{})
	}
	if err := unix.Mknod(StagedTUN, unix.S_IFCHR, int(unix.Mkdev(major, minor))); err != nil {
		return err
	}
	return os.Chmod(StagedTUN, 0o666)
}

// newName returns an unused name in the stage. The name is short, since all of an overlay's options must fit in one
// page.
func (s *supervisor) newName(kind string) string {
	s.nameCount++
	return fmt.Sprint(kind, s.nameCount)
}

// mkdir makes a directory that belongs to the guest's root user, with exactly the given mode.
func (s *supervisor) mkdir(dir string, mode os.FileMode) error {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	if err := os.Chown(dir, s.FirstID, s.FirstID); err != nil {
		return err
	}
	return os.Chmod(dir, mode)
}
