//go:build linux

package cgroup

import (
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

	"github.com/sandbox/sandbox/internal/hostfs"
)

const (
	recordFile = "cgroups"
	prefix     = "sandbox-"
	// cpuPeriod is in microseconds.
	cpuPeriod = 100_000
)

// A Group is one sandbox's cgroup, in each hierarchy that its limits need.
type Group struct {
	unified bool
	dirs    map[Controller]string
}

// Create makes a group for the controllers, after noting it in workDir for [Reclaim].
func (p Parent) Create(id, workDir string, wanted ...Controller) (*Group, error) {
	g := &Group{unified: p.unified, dirs: map[Controller]string{}}
	for _, c := range wanted {
		if err := p.Missing[c]; err != nil {
			return nil, err
		}
		g.dirs[c] = filepath.Join(p.dirs[c], prefix+id)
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
	if err := write(g.dirs[Memory], limit, bytes); err != nil {
		return err
	}
	err := write(g.dirs[Memory], swapFile, swap)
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
		return nil // v1 refuses a quota above an ancestor's, and that one holds anyway
	}
	return err
}

// LimitPids bounds processes and threads.
func (g *Group) LimitPids(n int) error { return write(g.dirs[Pids], "pids.max", n) }

// OOMKills counts the processes that the kernel killed for lack of memory.
func (g *Group) OOMKills() int {
	if g.unified {
		return int(g.sum("memory.events", "oom_kill"))
	}
	return int(g.sum("memory.oom_control", "oom_kill"))
}

// Unreclaimable is the bytes in use that the kernel cannot write out or drop.
func (g *Group) Unreclaimable() int64 {
	if g.unified {
		return g.sum("memory.stat", "anon", "shmem")
	}
	return g.sum("memory.stat", "total_rss", "total_shmem")
}

func (g *Group) sum(file string, keys ...string) (total int64) {
	dir, ok := g.dirs[Memory]
	if !ok {
		return 0
	}
	data, _ := os.ReadFile(filepath.Join(dir, file)) // a group that has gone uses nothing
	for line := range strings.Lines(string(data)) {
		if key, value, _ := strings.Cut(strings.TrimSpace(line), " "); slices.Contains(keys, key) {
			n, _ := strconv.ParseInt(value, 10, 64)
			total += n
		}
	}
	return total
}

func write(dir, name string, value any) error {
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

// RaiseMemory is LimitMemory for a limit above the present one.
func (g *Group) RaiseMemory(bytes int64) error {
	if !g.unified { // there the limit with swap may never be the lower
		if err := write(g.dirs[Memory], "memory.memsw.limit_in_bytes", bytes); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return g.LimitMemory(bytes)
}
