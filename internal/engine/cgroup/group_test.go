//go:build linux

package cgroup

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fakeGroup returns a Group whose controllers are all in one temporary directory, which has the given control files.
func fakeGroup(t *testing.T, unified bool, files map[string]string) *Group {
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return &Group{unified: unified, dirs: map[Controller]string{Memory: dir, CPU: dir, Pids: dir, cpuAccount: dir}}
}

// controlFiles returns the contents of each file of a fakeGroup.
func controlFiles(t *testing.T, g *Group) map[string]string {
	entries, err := os.ReadDir(g.dirs[Memory])
	require.NoError(t, err)
	files := map[string]string{}
	for _, entry := range entries {
		text, err := os.ReadFile(filepath.Join(g.dirs[Memory], entry.Name()))
		require.NoError(t, err)
		files[entry.Name()] = string(text)
	}
	return files
}

func TestLimitsAreWrittenToTheirControlFiles(t *testing.T) {
	memory := func(g *Group) error { return g.LimitMemory(4096) }
	cpus := func(n float64) func(*Group) error { return func(g *Group) error { return g.LimitCPU(n) } }
	for _, c := range []struct {
		name    string
		unified bool
		limit   func(*Group) error
		// want has every control file that the kernel offers.
		want map[string]string
	}{
		{"v2 memory", true, memory, map[string]string{"memory.max": "4096", "memory.swap.max": "0"}},
		{"v2 memory without swap", true, memory, map[string]string{"memory.max": "4096"}},
		{"v1 memory", false, memory, map[string]string{
			"memory.limit_in_bytes": "4096", "memory.memsw.limit_in_bytes": "4096", "memory.swappiness": "",
		}},
		{"v1 memory without swap accounting", false, memory, map[string]string{
			"memory.limit_in_bytes": "4096", "memory.swappiness": "0",
		}},
		{"v2 CPU", true, cpus(1.5), map[string]string{"cpu.max": "150000 100000"}},
		{"v1 CPU", false, cpus(0.25), map[string]string{"cpu.cfs_quota_us": "25000"}},
		{"no CPU limit", true, cpus(0), map[string]string{"cpu.max": ""}},
		{"processes", true, func(g *Group) error { return g.LimitPids(77) }, map[string]string{"pids.max": "77"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			empty := map[string]string{}
			for name := range c.want {
				empty[name] = ""
			}
			g := fakeGroup(t, c.unified, empty)
			require.NoError(t, c.limit(g))
			assert.Equal(t, c.want, controlFiles(t, g))
		})
	}
}

func TestALimitThatCannotBeSetIsAnError(t *testing.T) {
	for _, unified := range []bool{false, true} {
		for _, g := range []*Group{fakeGroup(t, unified, nil), {unified: unified}} {
			assert.Error(t, g.LimitMemory(4096))
			assert.Error(t, g.LimitCPU(1))
			assert.Error(t, g.LimitPids(1))
		}
	}
}

func TestUsageIsReadOnBothVersions(t *testing.T) {
	for name, g := range map[string]*Group{
		"v2": fakeGroup(t, true, map[string]string{
			"memory.current": "1000\n",
			"memory.stat":    "anon 300\nanon_thp 7\nfile 500\nshmem 20\nactive_file 100\ninactive_file 50\n",
			"memory.events":  "low 0\nmax 9\noom 5\noom_kill 3\noom_group_kill 1\n",
			"cpu.stat":       "usage_usec 2500000\nuser_usec 2000000\n",
		}),
		"v1": fakeGroup(t, false, map[string]string{
			"memory.usage_in_bytes": "1000\n",
			"memory.stat": "rss 1\nshmem 2\nactive_file 3\ntotal_rss 300\ntotal_rss_huge 7\ntotal_shmem 20\n" +
				"total_active_file 100\ntotal_inactive_file 50\n",
			"memory.oom_control": "oom_kill_disable 1\nunder_oom 1\noom_kill 3\n",
			"cpuacct.usage":      "2500000000\n",
		}),
	} {
		assert.EqualValues(t, 320, g.Unreclaimable(), name)
		assert.EqualValues(t, 850, g.NonCacheMemory(), name)
		assert.Equal(t, 3, g.OOMKills(), name)
		assert.Equal(t, 2500*time.Millisecond, g.CPUTime(), name)
	}
}

func TestUsageThatCannotBeReadIsZero(t *testing.T) {
	for name, g := range map[string]*Group{
		"no controller": {},
		"removed":       fakeGroup(t, true, nil),
		"malformed": fakeGroup(t, true, map[string]string{
			"memory.current": "max\n", "memory.stat": "anon\n", "memory.events": "oom_kill x\n", "cpu.stat": "\n",
		}),
		"more cache than memory": fakeGroup(t, true, map[string]string{
			"memory.current": "10\n", "memory.stat": "active_file 20\n",
		}),
	} {
		assert.Zero(t, g.Unreclaimable(), name)
		assert.Zero(t, g.NonCacheMemory(), name)
		assert.Zero(t, g.OOMKills(), name)
		assert.Zero(t, g.CPUTime(), name)
	}
}

func TestAResizeOnV2DropsTheCacheButKillsNothing(t *testing.T) {
	for _, c := range []struct {
		limit            int64
		err              error
		wantMax, reclaim string
	}{
		{limit: 1000, wantMax: "1000"},
		{limit: 600, wantMax: "600", reclaim: fmt.Sprint(400 + 1<<20)},
		{limit: 599, err: ErrTooSmall, reclaim: fmt.Sprint(401 + 1<<20)},
	} {
		g := fakeGroup(t, true, map[string]string{
			"memory.current": "1000\n", "memory.stat": "inactive_file 400\n", "memory.max": "", "memory.reclaim": "",
		})
		assert.Equal(t, c.err, g.ResizeMemory(c.limit), c.limit)
		files := controlFiles(t, g)
		assert.Equal(t, c.wantMax, files["memory.max"], c.limit)
		assert.Equal(t, c.reclaim, files["memory.reclaim"], c.limit)
	}
}

func TestReclaimRemovesWhatCreateMade(t *testing.T) {
	memory, cpu, work := t.TempDir(), t.TempDir(), t.TempDir()
	require.NoError(t, Reclaim(t.Context(), work), "nothing has been recorded")
	parent := Parent{dirs: map[Controller]string{Memory: memory, CPU: cpu, cpuAccount: cpu}}
	g, err := parent.Create("id", work)
	require.NoError(t, err)
	require.ElementsMatch(t, []string{memory + "/sandbox-id", cpu + "/sandbox-id"}, g.Dirs())
	for _, dir := range g.Dirs() {
		assert.DirExists(t, dir)
	}
	require.NoError(t, Reclaim(t.Context(), work))
	for _, dir := range g.Dirs() {
		assert.NoDirExists(t, dir)
	}
	assert.NoError(t, Reclaim(t.Context(), work), "a second time")
}

func TestACreateThatFailsHalfWayCanBeReclaimed(t *testing.T) {
	top, work := t.TempDir(), t.TempDir()
	parent := Parent{dirs: map[Controller]string{Memory: top, CPU: top + "/the-absent-one"}}
	_, err := parent.Create("id", work)
	require.ErrorIs(t, err, fs.ErrNotExist)
	require.DirExists(t, top+"/sandbox-id")
	require.NoError(t, Reclaim(t.Context(), work))
	assert.NoDirExists(t, top+"/sandbox-id")
}
