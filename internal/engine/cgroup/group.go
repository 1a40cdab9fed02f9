//go:build linux

package cgroup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	recordFile = "cgroups"
	prefix     = "sandbox-"
	// cpuPeriod is in microseconds.
	cpuPeriod = 100_000
)

// A Group is one sandbox's cgroup, in each hierarchy.
type Group struct {
	unified bool
	dirs    map[Controller]string
}

// Create makes a group with every controller that can be used, after noting it in workDir for [Reclaim].
func (p Parent) Create(id, workDir string) (*Group, error) {
	g := &Group{unified: p.unified, dirs: map[Controller]string{}}
	for c, dir := range p.dirs {
		g.dirs[c] = filepath.Join(dir, prefix+id)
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

// OfContainer returns the group of a process whose runtime has mounted that one alone.
func OfContainer() *Group {
	const top = "/sys/fs/cgroup"
	if _, err := os.Stat(top + "/cgroup.controllers"); err == nil {
		return &Group{unified: true, dirs: map[Controller]string{Memory: top, CPU: top}}
	}
	return &Group{dirs: map[Controller]string{Memory: top + "/memory", cpuAccount: top + "/cpuacct"}}
}

// Dirs lists the group's directories. There is at most one if it is Unified.
func (g *Group) Dirs() []string { return slices.Compact(slices.Sorted(maps.Values(g.dirs))) }

// Unified reports whether the group is on cgroup v2.
func (g *Group) Unified() bool { return g.unified }

// LimitMemory bounds memory and swap together.
func (g *Group) LimitMemory(bytes int64) error {
	limit, swapFile, swap := "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes
	if g.unified {
		limit, swapFile, swap = "memory.max", "memory.swap.max", 0
	}
	err := write(g.dirs[Memory], limit, bytes)
	if errors.Is(err, unix.EINVAL) && !g.unified { // there the limit with swap may never be the lower
		err = cmp.Or(write(g.dirs[Memory], swapFile, swap), write(g.dirs[Memory], limit, bytes))
	}
	if err != nil {
		return err
	}
	err = write(g.dirs[Memory], swapFile, swap)
	switch {
	case !errors.Is(err, fs.ErrNotExist):
		return err
	case g.unified:
		return nil // the kernel has no swap
	default:
		return write(g.dirs[Memory], "memory.swappiness", 0) // it does not count swap
	}
}

// LimitCPU bounds processor time, unless cpus is zero.
func (g *Group) LimitCPU(cpus float64) error {
	if cpus == 0 {
		return nil
	}
	quota := int64(cpus * cpuPeriod)
	if g.unified {
		return write(g.dirs[CPU], "cpu.max", fmt.Sprint(quota, cpuPeriod))
	}
	err := write(g.dirs[CPU], "cpu.cfs_quota_us", quota)
	if errors.Is(err, unix.EINVAL) {
		return write(g.dirs[CPU], "cpu.cfs_quota_us", -1) // v1 refuses a quota above an ancestor's, and that one holds anyway
	}
	return err
}

// LimitPids bounds processes and threads.
func (g *Group) LimitPids(n int) error { return write(g.dirs[Pids], "pids.max", n) }

// OOMKills counts the processes that the kernel killed for lack of memory.
func (g *Group) OOMKills() int {
	if g.unified {
		return int(g.sum(Memory, "memory.events", "oom_kill"))
	}
	return int(g.sum(Memory, "memory.oom_control", "oom_kill"))
}

// Unreclaimable is the bytes in use that the kernel cannot write out or drop.
func (g *Group) Unreclaimable() int64 {
	if g.unified {
		return g.sum(Memory, "memory.stat", "anon", "shmem")
	}
	return g.sum(Memory, "memory.stat", "total_rss", "total_shmem")
}

// Held is the bytes in use but for the page cache. It has the kernel's own part too,
// which a guest can make large, and of which some could be dropped.
func (g *Group) Held() int64 {
	if g.unified {
		return max(0, g.sum(Memory, "memory.current", "")-g.sum(Memory, "memory.stat", "active_file", "inactive_file"))
	}
	return max(0, g.sum(Memory, "memory.usage_in_bytes", "")-g.sum(Memory, "memory.stat", "total_active_file", "total_inactive_file"))
}

// ErrTooSmall is a limit below what a group holds.
var ErrTooSmall = errors.New("the workload holds more memory than that")

// ResizeMemory is LimitMemory for a group in use. It kills nothing to get under the limit.
func (g *Group) ResizeMemory(bytes int64) error {
	if current := func() int64 { return g.sum(Memory, "memory.current", "") }; g.unified && current() > bytes {
		_ = write(g.dirs[Memory], "memory.reclaim", current()-bytes+1<<20) // the next look says how it went
		if g.Held() > bytes {
			return ErrTooSmall
		}
	}
	if err := g.LimitMemory(bytes); !errors.Is(err, unix.EBUSY) {
		return err
	}
	return ErrTooSmall
}

// CPUTime is zero where it is not counted.
func (g *Group) CPUTime() time.Duration {
	if g.unified {
		return time.Duration(g.sum(Memory, "cpu.stat", "usage_usec")) * time.Microsecond
	}
	return time.Duration(g.sum(cpuAccount, "cpuacct.usage", ""))
}

// sum takes a number that stands alone on its line to have the key "".
func (g *Group) sum(c Controller, file string, keys ...string) (total int64) {
	dir, ok := g.dirs[c]
	if !ok {
		return 0
	}
	data, _ := os.ReadFile(filepath.Join(dir, file)) // a group that has gone uses nothing
	for line := range strings.Lines(string(data)) {
		key, value, hasKey := strings.Cut(strings.TrimSpace(line), " ")
		if !hasKey {
			key, value = "", key
		}
		if slices.Contains(keys, key) {
			n, _ := strconv.ParseInt(value, 10, 64)
			total += n
		}
	}
	return total
}

func write(dir, name string, value any) error {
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

// Reclaim removes the group noted in workDir, once its processes have gone.
func Reclaim(ctx context.Context, workDir string) error {
	record, err := os.ReadFile(filepath.Join(workDir, recordFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for line := range strings.Lines(string(record)) {
		if err := remove(ctx, strings.TrimSuffix(line, "\n")); err != nil {
			return err
		}
	}
	return nil
}

func remove(ctx context.Context, dir string) error {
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
