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

// A Jail describes the files of a command that stays in the foreground and has no network: a virtual machine's
// monitor, or a tool that reads an image.
type Jail struct {
	// Dir is under the [Stage], and is the command's working directory.
	Dir string
	// ReadOnly and Writable map names in Dir to the host paths that are bound there.
	ReadOnly, Writable map[string]string
	// Rlimits maps a resource, such as RLIMIT_CPU, to the command's limit.
	Rlimits map[int]uint64

	// Confine makes Dir the command's root directory, and runs the command as root of a user namespace.
	Confine bool
	// Programs maps names in Dir to the host paths that a confined command may run things from.
	Programs map[string]string
	// Trees are shown read-only, with their own owners and without their mounts.
	Trees []string
}

// buildJail mounts the files of the plan's Jail, and sets its resource limits for the command to inherit.
func (s *supervisor) buildJail() error {
	j := s.Jail
	if err := os.MkdirAll(j.Dir, 0o755); err != nil {
		return err
	}
	if j.Confine {
		if err := mount("tmpfs", j.Dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"); err != nil {
			return err
		}
	}
	if err := j.bindAll(j.ReadOnly, bindOptions{attributes: readOnly | unix.MOUNT_ATTR_NOEXEC}); err != nil {
		return err
	}
	if err := j.bindAll(j.Writable, bindOptions{attributes: unix.MOUNT_ATTR_NOEXEC}); err != nil {
		return err
	}
	executable := bindOptions{attributes: readOnly | unix.MOUNT_ATTR_NOSUID, recursive: true}
	if err := j.bindAll(j.Programs, executable); err != nil {
		return err
	}
	for resource, limit := range j.Rlimits {
		if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: limit}); err != nil {
			return err
		}
	}
	if !j.Confine {
		return nil
	}
	return s.confine()
}

// bindAll binds each host path in files at its name in the jail, parents first.
func (j *Jail) bindAll(files map[string]string, opts bindOptions) error {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		target := filepath.Join(j.Dir, name)
		if _, err := os.Lstat(target); err == nil {
			continue // the bind of a parent directory already shows this name
		}
		if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
			return err
		}
		if err := bind(files[name], target, opts); err != nil {
			return err
		}
	}
	return nil
}

// confine adds the jail's Trees and a /proc, and makes the jail the root of the supervisor's mount namespace.
func (s *supervisor) confine() (err error) {
	j := s.Jail
	// Without following links, a name that is swapped for one leads nowhere.
	opts := bindOptions{attributes: readOnly | unix.MOUNT_ATTR_NOEXEC | unix.MOUNT_ATTR_NOSYMFOLLOW}
	if s.FirstID != 0 {
		ids := idRange(0, s.FirstID, IDs)
		if opts.idMap, err = newUserNamespace(ids, ids); err != nil {
			return err
		}
		defer opts.idMap.Close()
	}
	trees := map[string]string{}
	for i, tree := range j.Trees {
		trees[filepath.Join(TreesDir, strconv.Itoa(i))] = tree
	}
	if err := j.bindAll(trees, opts); err != nil {
		return err
	}
	proc := filepath.Join(j.Dir, "proc")
	if err := os.Mkdir(proc, 0o755); err != nil {
		return err
	}
	if err := os.Chdir(j.Dir); err != nil {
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

// jailProcess sets attr so that the command starts in the jail, with namespaces of its own.
func (s *supervisor) jailProcess(attr *syscall.ProcAttr) {
	attr.Dir = s.Jail.Dir
	attr.Sys.Cloneflags = unix.CLONE_NEWNET | unix.CLONE_NEWIPC
	if s.Jail.Confine && s.FirstID != 0 {
		ids := idRange(0, s.FirstID, IDs)
		attr.Sys.Cloneflags |= unix.CLONE_NEWUSER
		attr.Sys.UidMappings = ids
		attr.Sys.GidMappings = ids
		attr.Sys.GidMappingsEnableSetgroups = true
		attr.Sys.Credential = &syscall.Credential{}
	}
}

// HostPath returns the path by which the host reaches a path in the supervisor's mount namespace.
func (p *Process) HostPath(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", p.pid, path)
}

// RunJailed runs the command of a plan that has a Jail to its end. If the command fails, the error is what it logged.
func RunJailed(ctx context.Context, plan Plan) error {
	p, err := Launch(plan)
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, p.Kill)
	defer stop()
	_, _ = io.Copy(io.Discard, p.Stream) // the exit status reports any failure
	err = p.cmd.Wait()
	log := p.Stop()
	if err != nil && ctx.Err() == nil {
		return errors.New(log)
	}
	return ctx.Err()
}
