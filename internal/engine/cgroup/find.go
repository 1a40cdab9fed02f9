//go:build linux

// Package cgroup limits a sandbox's memory, CPU and processes, on cgroup v1 and v2 (the "unified" hierarchy).
//
// [Find] returns the [Parent] under which sandboxes' cgroups can be made, and [Parent.Create] makes the [Group] of one
// sandbox. The runtimes are told to leave cgroups alone, so that limits mean the same on all of them and a crash
// leaves only the directories that this package has recorded.
package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A Controller is one kind of limit.
type Controller string

// The controllers that are used.
const (
	Memory Controller = "memory"
	CPU    Controller = "cpu"
	Pids   Controller = "pids"
	// cpuAccount measures processor time on v1, and limits nothing. On v2 every cgroup measures that time.
	cpuAccount Controller = "cpuacct"
)

// controllers are the controllers that enforce limits.
var controllers = []Controller{Memory, CPU, Pids}

// Remedy tells a user how to make a missing controller usable.
const Remedy = "set Delegate=yes in your service's unit, or in user@.service for a login; run as root; " +
	"or set CgroupParent"

// A Parent is where sandboxes' cgroups can be made.
type Parent struct {
	unified bool
	dirs    map[Controller]string
	// Missing says why a controller cannot be used.
	Missing map[Controller]error
}

// Find returns the Parent for the cgroup at path, which is spelled as in /proc/self/cgroup. If path is empty, Find
// takes this process's own cgroup. On v2 a cgroup cannot have both processes and children, so there Find takes the
// nearest ancestor that is writable and delegates the memory controller.
func Find(path string) Parent {
	own, err := cgroupsOf("self")
	if err != nil {
		return Unusable(err)
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return Unusable(err)
	}
	return findAmong(mounts, own, path)
}

// findAmong is Find, given the cgroup filesystems and the result of cgroupsOf.
func findAmong(mounts []*mountinfo.Info, own map[string]string, path string) Parent {
	if _, hasV1 := own[string(Memory)]; hasV1 {
		return parentOnV1(mounts, own, path)
	}
	return parentOnV2(mounts, own[""], path)
}

// Unusable returns a Parent that lacks every controller because of err.
func Unusable(err error) Parent {
	p := Parent{unified: true, Missing: map[Controller]error{}}
	for _, c := range controllers {
		p.Missing[c] = err
	}
	return p
}

// parentOnV1 looks for each controller in its own hierarchy.
func parentOnV1(mounts []*mountinfo.Info, own map[string]string, path string) Parent {
	p := Parent{dirs: map[Controller]string{}, Missing: map[Controller]error{}}
	for _, c := range controllers {
		dir, err := findV1(mounts, c, own[string(c)], path)
		if err != nil {
			p.Missing[c] = err
			continue
		}
		p.dirs[c] = dir
	}
	if dir, err := findV1(mounts, cpuAccount, own[string(cpuAccount)], path); err == nil {
		p.dirs[cpuAccount] = dir
	}
	return p
}

// parentOnV2 finds one directory, and checks which controllers its children would have.
func parentOnV2(mounts []*mountinfo.Info, own, path string) Parent {
	dir, err := findV2(mounts, own, path)
	if err != nil {
		return Unusable(err)
	}
	p := Parent{unified: true, dirs: map[Controller]string{}, Missing: map[Controller]error{}}
	for _, c := range controllers {
		if isDelegated(dir, c) {
			p.dirs[c] = dir
		} else {
			p.Missing[c] = fmt.Errorf("cgroup %s does not delegate the %s controller", dir, c)
		}
	}
	return p
}

// cgroupsOf maps the name of each v1 controller, and "" for v2, to the path of a process's cgroup.
func cgroupsOf(process string) (map[string]string, error) {
	data, err := os.ReadFile("/proc/" + process + "/cgroup")
	own := map[string]string{}
	for line := range strings.Lines(string(data)) {
		if fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3); len(fields) == 3 {
			for name := range strings.SplitSeq(fields[1], ",") {
				own[name] = fields[2]
			}
		}
	}
	return own, err
}

// locate returns the directory of the cgroup at path, and the mount point above it. It takes the latest mount that
// matches and shows path.
func locate(mounts []*mountinfo.Info, path string, matches func(*mountinfo.Info) bool) (top, dir string, _ error) {
	for _, m := range slices.Backward(mounts) {
		if matches(m) && hostfs.Contains(m.Root, path) {
			return m.Mountpoint, filepath.Join(m.Mountpoint, strings.TrimPrefix(path, m.Root)), nil
		}
	}
	return "", "", errors.New("the controller's cgroup filesystem is not mounted")
}

// findV1 returns the directory of the cgroup at path, or else at own, in the v1 hierarchy of c.
func findV1(mounts []*mountinfo.Info, c Controller, own, path string) (string, error) {
	if path == "" {
		path = own
	}
	_, dir, err := locate(mounts, path, func(m *mountinfo.Info) bool {
		return slices.Contains(strings.Split(m.VFSOptions, ","), string(c))
	})
	if err != nil {
		return "", err
	}
	return dir, checkWritable(dir)
}

// findV2 returns the directory of the v2 cgroup at path. If path is empty, findV2 searches upward from own.
func findV2(mounts []*mountinfo.Info, own, path string) (string, error) {
	isUnified := func(m *mountinfo.Info) bool { return m.FSType == "cgroup2" }
	if path != "" {
		_, dir, err := locate(mounts, path, isUnified)
		if err != nil {
			return "", err
		}
		enableControllers(dir)
		return dir, checkWritable(dir)
	}
	top, start, err := locate(mounts, own, isUnified)
	if err != nil {
		return "", err
	}
	for dir := start; checkWritable(dir) == nil; dir = filepath.Dir(dir) {
		if dir == top {
			enableControllers(dir)
		}
		if dir == top || isDelegated(dir, Memory) {
			return dir, nil
		}
	}
	return "", fmt.Errorf("no cgroup at or above %s is both writable and delegating", start)
}

// checkWritable fails unless this process may create a cgroup in dir.
func checkWritable(dir string) error {
	if err := unix.Faccessat(unix.AT_FDCWD, dir, unix.W_OK, unix.AT_EACCESS); err != nil {
		return fmt.Errorf("cannot create a cgroup in %s: %w", dir, err)
	}
	return nil
}

// enableControllers tries to make every controller available to the children of the v2 cgroup at dir.
func enableControllers(dir string) {
	for _, c := range controllers {
		if !isDelegated(dir, c) {
			_ = writeControl(dir, "cgroup.subtree_control", "+"+string(c)) // callers check with isDelegated
		}
	}
}

// isDelegated reports whether the children of the v2 cgroup at dir have the controller c.
func isDelegated(dir string, c Controller) bool {
	enabled, _ := os.ReadFile(filepath.Join(dir, "cgroup.subtree_control"))
	return slices.Contains(strings.Fields(string(enabled)), string(c))
}
