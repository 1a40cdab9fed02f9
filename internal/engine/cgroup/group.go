//go:build linux

package cgroup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	// recordFile, in a sandbox's work directory, lists the directories of its Group, one to a line.
	recordFile = "cgroups"
	// namePrefix and the sandbox's id make the name of its cgroup.
	namePrefix = "sandbox-"
	// cpuPeriod is the interval, in microseconds, to which a CPU quota applies.
	cpuPeriod = 100_000
)

// A Group is one sandbox's cgroup, in each hierarchy.
type Group struct {
	unified bool
	dirs    map[Controller]string
	// workDir is the directory of [Parent.Create].
	workDir string
}

// Create makes a Group with every controller that can be used. It first records the directories in workDir, so that
// [Reclaim] finds them after a crash.
func (p Parent) Create(id, workDir string) (*Group, error) {
	g := &Group{unified: p.unified, dirs: map[Controller]string{}, workDir: workDir}
	for c, dir := range p.dirs {
		g.dirs[c] = filepath.Join(dir, namePrefix+id)
	}
	if err := hostfs.WriteFile(filepath.Join(workDir, recordFile), []byte(strings.Join(g.Dirs(), "\n"))); err != nil {
		return nil, err
	}
	for _, dir := range g.Dirs() {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return nil, err
		}
	}
	return g, nil
}

// OfContainer returns the Group of the container that this process runs in. The container's runtime must have mounted
// that cgroup, and no other, at /sys/fs/cgroup.
func OfContainer() *Group {
	const top = "/sys/fs/cgroup"
	if _, err := os.Stat(top + "/cgroup.controllers"); err == nil {
		return &Group{unified: true, dirs: map[Controller]string{Memory: top, CPU: top}}
	}
	return &Group{dirs: map[Controller]string{Memory: top + "/memory", cpuAccount: top + "/cpuacct"}}
}

// storedGroup is a Group in JSON, for another process.
type storedGroup struct {
	Unified bool                  `json:"unified"`
	Dirs    map[Controller]string `json:"dirs"`
	WorkDir string                `json:"workDir"`
}

// MarshalJSON implements [json.Marshaler].
func (g *Group) MarshalJSON() ([]byte, error) {
	return json.Marshal(storedGroup{g.unified, g.dirs, g.workDir})
}

// UnmarshalJSON implements [json.Unmarshaler].
func (g *Group) UnmarshalJSON(text []byte) error {
	var stored storedGroup
	err := json.Unmarshal(text, &stored)
	*g = Group{stored.Unified, stored.Dirs, stored.WorkDir}
	return err
}

// Dirs lists the group's directories. A group on cgroup v2 has at most one.
func (g *Group) Dirs() []string { return slices.Compact(slices.Sorted(maps.Values(g.dirs))) }

// Has reports whether the group has a controller.
func (g *Group) Has(c Controller) bool { return g.dirs[c] != "" }

// Unified reports whether the group is on cgroup v2.
func (g *Group) Unified() bool { return g.unified }

// LimitMemory bounds memory and swap together.
func (g *Group) LimitMemory(bytes int64) error {
	if g.unified {
		return limitMemoryV2(g.dirs[Memory], bytes)
	}
	return limitMemoryV1(g.dirs[Memory], bytes)
}

// limitMemoryV2 bounds memory, and allows no swap.
func limitMemoryV2(dir string, bytes int64) error {
	if err := writeControl(dir, "memory.max", bytes); err != nil {
		return err
	}
	err := writeControl(dir, "memory.swap.max", 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // the kernel has no swap
	}
	return err
}

// limitMemoryV1 sets the same bound on memory, and on memory plus swap.
func limitMemoryV1(dir string, bytes int64) error {
	const memoryFile, withSwapFile = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"
	err := writeControl(dir, memoryFile, bytes)
	if errors.Is(err, unix.EINVAL) {
		// The bound with swap may never be the lower of the two, so a raise must begin with it.
		if err := writeControl(dir, withSwapFile, bytes); err != nil {
			return err
		}
		err = writeControl(dir, memoryFile, bytes)
	}
	if err != nil {
		return err
	}
	err = writeControl(dir, withSwapFile, bytes)
	if errors.Is(err, fs.ErrNotExist) {
		return writeControl(dir, "memory.swappiness", 0) // the kernel does not count swap, so avoid using any
	}
	return err
}

// LimitCPU bounds processor time, unless cpus is zero.
func (g *Group) LimitCPU(cpus float64) error {
	if cpus == 0 {
		return nil
	}
	quota := int64(cpus * cpuPeriod)
	if g.unified {
		return writeControl(g.dirs[CPU], "cpu.max", fmt.Sprint(quota, cpuPeriod))
	}
	err := writeControl(g.dirs[CPU], "cpu.cfs_quota_us", quota)
	if errors.Is(err, unix.EINVAL) {
		// v1 refuses a quota above an ancestor's. The ancestor's quota is then the tighter bound, and still applies.
		return writeControl(g.dirs[CPU], "cpu.cfs_quota_us", -1)
	}
	return err
}

// LimitPids bounds processes and threads.
func (g *Group) LimitPids(n int) error { return writeControl(g.dirs[Pids], "pids.max", n) }

// ErrTooSmall is returned by [Group.ResizeMemory] for a limit below what the group holds.
var ErrTooSmall = errors.New("the workload holds more memory than the new limit")

// ResizeMemory is LimitMemory for a group in use. It returns [ErrTooSmall], and kills nothing, if the group cannot get
// under the limit.
func (g *Group) ResizeMemory(bytes int64) error {
	if g.unified && !g.reclaimDownTo(bytes) {
		return ErrTooSmall // v2 would accept the limit, and kill processes to meet it
	}
	err := g.LimitMemory(bytes)
	if errors.Is(err, unix.EBUSY) {
		return ErrTooSmall
	}
	return err
}

// reclaimDownTo asks the kernel to free what a v2 group uses above bytes, and reports whether the group then fits.
func (g *Group) reclaimDownTo(bytes int64) bool {
	const margin = 1 << 20
	excess := g.sum(Memory, "memory.current", "") - bytes
	if excess <= 0 {
		return true
	}
	_ = writeControl(g.dirs[Memory], "memory.reclaim", excess+margin) // the measurement below shows the result
	return g.NonCacheMemory() <= bytes
}

// writeControl writes value to an existing control file of the cgroup at dir.
func writeControl(dir, name string, value any) error {
	if dir == "" {
		return fmt.Errorf("there is no cgroup with %s", name)
	}
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = fmt.Fprint(file, value)
	return err
}

// Reclaim removes the group that [Parent.Create] recorded in workDir. It waits for the group's processes to end.
func Reclaim(ctx context.Context, workDir string) error {
	record, err := os.ReadFile(filepath.Join(workDir, recordFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for line := range strings.Lines(string(record)) {
		if err := removeWhenEmpty(ctx, strings.TrimSuffix(line, "\n")); err != nil {
			return err
		}
	}
	return nil
}

// removeWhenEmpty removes the cgroup at dir, and tries again for as long as it has processes and ctx has not ended.
func removeWhenEmpty(ctx context.Context, dir string) error {
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := unix.Rmdir(dir)
		if err == nil || errors.Is(err, unix.ENOENT) {
			return nil
		}
		if errors.Is(err, unix.EBUSY) && ctx.Err() == nil {
			time.Sleep(pause)
			continue
		}
		return &fs.PathError{Op: "remove cgroup", Path: dir, Err: err}
	}
}
