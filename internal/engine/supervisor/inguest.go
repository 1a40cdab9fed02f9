//go:build linux

package supervisor

import (
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/moby/sys/mountinfo"

	"github.com/sandbox/sandbox/internal/proto/stub"
)

// The agent of a guest that shares the host's kernel may not mount, so the supervisor does that for it.

// CoverLimits has the supervisor call [stub.CoverLimits] in the guest. No command may have run there yet.
func (p *Process) CoverLimits(ctx context.Context) error {
	return p.call(ctx, request{CoverLimits: true}, nil)
}

// ResizeSharedMemory has the supervisor call [stub.ResizeSharedMemory] in the guest.
func (p *Process) ResizeSharedMemory(ctx context.Context, memory int64) error {
	return p.call(ctx, request{SharedMemoryFor: &memory}, nil)
}

// coverLimits answers the request of [Process.CoverLimits].
func (s *supervisor) coverLimits(ctx context.Context) error {
	if err := s.awaitGuest(ctx); err != nil {
		return err
	}
	return inGuest(stub.CoverLimits, "cgroup", "mnt")
}

// resizeSharedMemory answers the request of [Process.ResizeSharedMemory]. A link in the image may have led a bind to
// that directory, so it leaves alone any filesystem that is mounted outside the guest too.
func resizeSharedMemory(memory int64) error {
	outside, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	resize := func() error {
		if err := unix.Chdir(stub.SharedMemoryDir); err != nil {
			return err
		}
		var stat unix.Stat_t
		if err := unix.Stat(".", &stat); err != nil {
			return err
		}
		var filesystem unix.Statfs_t
		if err := unix.Statfs(".", &filesystem); err != nil {
			return err
		}
		isSame := func(m *mountinfo.Info) bool { return unix.Mkdev(uint32(m.Major), uint32(m.Minor)) == stat.Dev }
		if filesystem.Type != unix.TMPFS_MAGIC || slices.ContainsFunc(outside, isSame) {
			return nil
		}
		return stub.ResizeSharedMemory(".", memory)
	}
	return inGuest(resize, "mnt")
}

// awaitGuest waits until the runtime has finished starting the guest, which may be after the agent has answered.
func (s *supervisor) awaitGuest(ctx context.Context) error {
	select {
	case <-s.guestStarted:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// inGuest runs work on a thread that has joined the guest's namespaces of the given kinds. In the guest's mount
// namespace, no link can lead out to the host's files.
func inGuest(work func() error, kinds ...string) error {
	pid, err := guestPID()
	if err != nil {
		return err
	}
	var namespaces []*os.File
	for _, kind := range kinds {
		namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
		if err != nil {
			return err
		}
		defer namespace.Close()
		namespaces = append(namespaces, namespace)
	}
	return onDisposableThread(func() error {
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return err
		}
		for _, namespace := range namespaces {
			if err := unix.Setns(int(namespace.Fd()), 0); err != nil {
				return &os.PathError{Op: "join", Path: namespace.Name(), Err: err}
			}
		}
		return work()
	})
}

// CgroupSource returns the path at which CRIU finds the cgroup to mount at target in a guest that it restores. CRIU
// could not mount one there itself.
func CgroupSource(target string) string {
	name := path.Base(target)
	if !slices.Contains(stub.V1Controllers, name) {
		name = stub.Unified
	}
	return Stage + "/cgroup-" + name
}

// stageCgroupSources binds each [CgroupSource], if the plan is ForCRIU.
func (s *supervisor) stageCgroupSources() error {
	if !s.ForCRIU {
		return nil
	}
	for _, name := range append([]string{stub.Unified}, stub.V1Controllers...) {
		dir, err := filepath.EvalSymlinks(s.cgroupWith(name))
		if err != nil {
			continue // the host has no such hierarchy, and a guest that had one does not restore
		}
		if err := bind(dir, CgroupSource(name), bindOptions{attributes: readOnly}); err != nil {
			return err
		}
	}
	return nil
}

// cgroupWith returns the directory of the guest's cgroup for a controller of version 1, or for [stub.Unified].
func (s *supervisor) cgroupWith(controller string) string {
	for _, dir := range s.Cgroups {
		files, _ := filepath.Glob(filepath.Join(dir, controller+".*")) // at worst, the directory is passed over
		if len(files) > 0 || s.CgroupUnified && controller == stub.Unified {
			return dir
		}
	}
	// The guest stays in the supervisor's cgroup.
	if controller != stub.Unified {
		return filepath.Join(cgroupFS, controller) // which is covered in the guest
	}
	membership, _ := os.ReadFile("/proc/self/cgroup") // a kernel without cgroups has no such file
	_, own, _ := strings.Cut(string(membership), "0::")
	return filepath.Join(cgroupFS, strings.TrimSpace(own))
}
