//go:build linux

// Package cgroup limits a sandbox's memory, CPU and processes, on cgroup v1 and
// v2. The runtimes are told to leave cgroups alone, so that limits mean the same
// on all of them and a crash leaves only what is recorded here.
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
	// cpuAccount limits nothing. On v2 every cgroup does its work.
	cpuAccount Controller = "cpuacct"
)

var controllers = []Controller{Memory, CPU, Pids}

// Remedy is for a controller that cannot be used.
const Remedy = "run as root, or in a delegated cgroup (`systemd-run --user --scope -p Delegate=yes`), or set CgroupParent"

// A Parent is where sandboxes' cgroups can be made.
type Parent struct {
	unified bool
	dirs    map[Controller]string
	// Missing says why a controller cannot be used.
	Missing map[Controller]error
}

// Find looks under path, as /proc/self/cgroup would spell it. If that is empty
// it takes this process's own cgroup or, since on v2 that cannot have both
// processes and children, the nearest ancestor that will do.
func Find(path string) Parent {
	p := Parent{dirs: map[Controller]string{}, Missing: map[Controller]error{}}
	own, err := ownCgroups()
	var mounts []*mountinfo.Info
	if err == nil {
		mounts, err = mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	}
	_, hasV1 := own[string(Memory)]
	p.unified = !hasV1
	var unifiedDir string
	if err == nil && p.unified {
		unifiedDir, err = findUnified(mounts, own[""], path)
	}
	for _, c := range controllers {
		dir, err := unifiedDir, err
		switch {
		case err != nil:
		case !p.unified:
			dir, err = findLegacy(mounts, c, own[string(c)], path)
		case !delegates(dir, c):
			err = fmt.Errorf("cgroup %s does not delegate the %s controller", dir, c)
		}
		if err != nil {
			p.Missing[c] = err
		} else {
			p.dirs[c] = dir
		}
	}
	if dir, err := findLegacy(mounts, cpuAccount, own[string(cpuAccount)], path); err == nil && !p.unified {
		p.dirs[cpuAccount] = dir
	}
	return p
}

// ownCgroups maps each v1 controller, and "" for v2, to this process's path.
func ownCgroups() (map[string]string, error) {
	data, err := os.ReadFile("/proc/self/cgroup")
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

func locate(mounts []*mountinfo.Info, path string, serves func(*mountinfo.Info) bool) (top, dir string, _ error) {
	for _, m := range slices.Backward(mounts) {
		if serves(m) && hostfs.Contains(m.Root, path) {
			return m.Mountpoint, filepath.Join(m.Mountpoint, strings.TrimPrefix(path, m.Root)), nil
		}
	}
	return "", "", errors.New("its cgroup filesystem is not mounted")
}

func findLegacy(mounts []*mountinfo.Info, c Controller, own, path string) (string, error) {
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

func findUnified(mounts []*mountinfo.Info, own, path string) (string, error) {
	isUnified := func(m *mountinfo.Info) bool { return m.FSType == "cgroup2" }
	if path != "" {
		_, dir, err := locate(mounts, path, isUnified)
		if err != nil {
			return "", err
		}
		delegate(dir)
		return dir, checkWritable(dir)
	}
	top, start, err := locate(mounts, own, isUnified)
	if err != nil {
		return "", err
	}
	for dir := start; checkWritable(dir) == nil; dir = filepath.Dir(dir) {
		if dir == top {
			delegate(dir)
		}
		if dir == top || delegates(dir, Memory) {
			return dir, nil
		}
	}
	return "", fmt.Errorf("no cgroup at or above %s is both writable and delegating", start)
}

func checkWritable(dir string) error {
	if err := unix.Faccessat(unix.AT_FDCWD, dir, unix.W_OK, unix.AT_EACCESS); err != nil {
		return fmt.Errorf("cannot create a cgroup in %s: %w", dir, err)
	}
	return nil
}

func delegate(dir string) {
	for _, c := range controllers {
		if !delegates(dir, c) {
			_ = write(dir, "cgroup.subtree_control", "+"+string(c)) // delegates says whether it worked
		}
	}
}

func delegates(dir string, c Controller) bool {
	enabled, _ := os.ReadFile(filepath.Join(dir, "cgroup.subtree_control"))
	return slices.Contains(strings.Fields(string(enabled)), string(c))
}
