//go:build linux

package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// TreesDir is where a confined command finds a jail's Trees, as 0, 1, ...
const TreesDir = "/trees"

// A Jail is the files of a command that stays in the foreground and has no
// network: a virtual machine's monitor, or a tool that reads an image.
type Jail struct {
	// Dir is under the [Stage], and is the command's working directory.
	Dir string
	// These map names in Dir to host paths.
	ReadOnly, Writable map[string]string
	// Rlimits are by resource.
	Rlimits map[int]uint64

	// Confine makes Dir the root, and the command root of a user namespace.
	// Programs are then the host's directories that it may run things from.
	Confine  bool
	Programs map[string]string
	// Trees are shown read-only, with their own owners and without their mounts.
	Trees []string
}

func (s *stage) furnishJail() error {
	j := s.Jail
	if err := os.MkdirAll(j.Dir, 0o755); err != nil {
		return err
	}
	if j.Confine {
		if err := mount("tmpfs", j.Dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"); err != nil {
			return err
		}
	}
	err := errors.Join(
		j.bindAll(j.ReadOnly, bindOptions{attributes: readOnly | unix.MOUNT_ATTR_NOEXEC}),
		j.bindAll(j.Writable, bindOptions{attributes: unix.MOUNT_ATTR_NOEXEC}),
		j.bindAll(j.Programs, bindOptions{attributes: readOnly | unix.MOUNT_ATTR_NOSUID, recursive: true}))
	for resource, limit := range j.Rlimits {
		err = errors.Join(err, unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: limit}))
	}
	if err != nil || !j.Confine {
		return err
	}
	return s.confine()
}

func (j *Jail) bindAll(files map[string]string, opts bindOptions) error {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		target := filepath.Join(j.Dir, name)
		if _, err := os.Lstat(target); err == nil {
			continue // it came with its parent
		}
		if err := errors.Join(os.MkdirAll(filepath.Dir(target), 0o755), bind(files[name], target, opts)); err != nil {
			return err
		}
	}
	return nil
}

func (s *stage) confine() (err error) {
	j := s.Jail
	// Without following links, a name that is swapped for one leads nowhere.
	opts := bindOptions{attributes: readOnly | unix.MOUNT_ATTR_NOEXEC | unix.MOUNT_ATTR_NOSYMFOLLOW}
	if s.FirstID != 0 {
		ids := idRange(0, s.FirstID, IDs)
		if opts.shift, err = userNamespace(ids, ids); err != nil {
			return err
		}
		defer opts.shift.Close()
	}
	trees := map[string]string{}
	for i, tree := range j.Trees {
		trees[filepath.Join(TreesDir, strconv.Itoa(i))] = tree
	}
	proc := filepath.Join(j.Dir, "proc")
	if err := errors.Join(j.bindAll(trees, opts), os.Mkdir(proc, 0o755), os.Chdir(j.Dir)); err != nil {
		return err
	}
	if err := mount("proc", proc, "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "subset=pid"); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	j.Dir = "/"
	return unix.Unmount(".", unix.MNT_DETACH)
}

func (s *stage) jailProcess(attr *syscall.ProcAttr) {
	attr.Dir, attr.Sys.Cloneflags = s.Jail.Dir, unix.CLONE_NEWNET|unix.CLONE_NEWIPC
	if s.Jail.Confine && s.FirstID != 0 {
		ids := idRange(0, s.FirstID, IDs)
		attr.Sys.Cloneflags |= unix.CLONE_NEWUSER
		attr.Sys.UidMappings, attr.Sys.GidMappings, attr.Sys.GidMappingsEnableSetgroups = ids, ids, true
		attr.Sys.Credential = &syscall.Credential{}
	}
}

// HostPath is how the host reaches a path in the supervisor's namespace.
func (p *Process) HostPath(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", p.cmd.Process.Pid, path)
}

// Do runs a jail's command to its end.
func Do(ctx context.Context, plan Plan) error {
	p, err := Launch(plan)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = p.cmd.Process.Kill() })()
	_, _ = io.Copy(io.Discard, p.Stream) // the status says how it went
	err = p.cmd.Wait()
	if log := p.Stop(); err != nil && ctx.Err() == nil {
		return errors.New(log)
	}
	return ctx.Err()
}
