//go:build linux

package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// leafName is the cgroup to which [Take] moves the processes of a delegated one.
const leafName = "host"

// PathOf returns the path of a process's cgroup, or "" on cgroup v1. process is an id, or "self".
func PathOf(process string) (string, error) {
	paths, err := cgroupsOf(process)
	if _, hasV1 := paths[string(Memory)]; hasV1 {
		return "", err
	}
	return paths[""], err
}

// Take returns the Parent for the v2 cgroup at path, which must have been delegated to this process. A cgroup cannot
// have both processes and children with controllers, so Take first moves its processes to a leaf.
func Take(path string) Parent {
	dir, err := dirOf(path)
	if err == nil {
		err = vacate(dir)
	}
	if err != nil {
		return Unusable(err)
	}
	return Find(path)
}

// dirOf returns the directory of the v2 cgroup at path, if this process may change it.
func dirOf(path string) (string, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup2"))
	if err != nil {
		return "", err
	}
	_, dir, err := locate(mounts, path, func(*mountinfo.Info) bool { return true })
	if err != nil {
		return "", err
	}
	return dir, checkWritable(dir)
}

// vacate moves every process of the cgroup at dir to its leaf. It looks again, since a process may fork meanwhile.
func vacate(dir string) error {
	const maxRounds = 100
	leaf := filepath.Join(dir, leafName)
	for range maxRounds {
		pids, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		if len(pids) == 0 {
			return err
		}
		if err := os.Mkdir(leaf, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		for pid := range strings.FieldsSeq(string(pids)) {
			if err := writeControl(leaf, "cgroup.procs", pid); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
	}
	return fmt.Errorf("processes keep arriving in %s", dir)
}

// MissingBelow says why each controller could not be had in a cgroup that is delegated somewhere below the v2 cgroup at
// path.
func MissingBelow(path string) map[Controller]error {
	dir, err := dirOf(path)
	if err != nil {
		return Unusable(err).Missing
	}
	available, err := os.ReadFile(filepath.Join(dir, "cgroup.controllers"))
	missing := map[Controller]error{}
	for _, c := range controllers {
		if !slices.Contains(strings.Fields(string(available)), string(c)) {
			missing[c] = cmp.Or(err, fmt.Errorf("cgroup %s has not been given the %s controller", dir, c))
		}
	}
	return missing
}

// IsWritable reports whether this process may make cgroups in the v2 cgroup at path.
func IsWritable(path string) bool {
	_, err := dirOf(path)
	return err == nil
}
