//go:build linux

package cgroup

import (
	"io/fs"
	"os"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fakeV2 returns the mount of a v2 hierarchy in a temporary directory. enabled has each cgroup's subtree_control.
func fakeV2(t *testing.T, enabled map[string]string) *mountinfo.Info {
	top := t.TempDir()
	for path, names := range enabled {
		require.NoError(t, os.MkdirAll(top+path, 0o700))
		require.NoError(t, os.WriteFile(top+path+"/cgroup.subtree_control", []byte(names), 0o600))
	}
	return &mountinfo.Info{FSType: "cgroup2", Root: "/", Mountpoint: top}
}

func TestV2TakesTheNearestAncestorThatDelegatesMemory(t *testing.T) {
	m := fakeV2(t, map[string]string{"/": "cpu memory pids", "/user": "memory pids\n", "/user/app": ""})
	p := findAmong([]*mountinfo.Info{m}, map[string]string{"": "/user/app"}, "")
	assert.True(t, p.unified)
	assert.Equal(t, map[Controller]string{Memory: m.Mountpoint + "/user", Pids: m.Mountpoint + "/user"}, p.dirs)
	assert.Len(t, p.Missing, 1)
	assert.ErrorContains(t, p.Missing[CPU], "does not delegate the cpu controller")
}

func TestV2TakesANamedCgroupOrNone(t *testing.T) {
	mounts := []*mountinfo.Info{fakeV2(t, map[string]string{"/": "cpu memory pids", "/named": "cpu memory pids"})}
	own := map[string]string{"": "/"}
	p := findAmong(mounts, own, "/named")
	assert.Empty(t, p.Missing)
	assert.Equal(t, mounts[0].Mountpoint+"/named", p.dirs[Memory])

	p = findAmong(mounts, own, "/absent")
	assert.Empty(t, p.dirs)
	for _, c := range controllers {
		assert.ErrorIs(t, p.Missing[c], fs.ErrNotExist)
	}
}

func TestV1FindsEachControllerInItsOwnHierarchy(t *testing.T) {
	memory, cpu := t.TempDir(), t.TempDir()
	require.NoError(t, os.Mkdir(memory+"/app", 0o700))
	mounts := []*mountinfo.Info{
		{FSType: "cgroup", VFSOptions: "rw,memory", Root: "/", Mountpoint: memory},
		// A container sees only its own part of a hierarchy.
		{FSType: "cgroup", VFSOptions: "rw,cpu,cpuacct", Root: "/container", Mountpoint: cpu},
		{FSType: "cgroup", VFSOptions: "rw,cpuset", Root: "/", Mountpoint: t.TempDir()},
	}
	own := map[string]string{"memory": "/app", "cpu": "/container", "cpuacct": "/container", "pids": "/", "": "/"}
	p := findAmong(mounts, own, "")
	assert.False(t, p.unified)
	assert.Equal(t, map[Controller]string{Memory: memory + "/app", CPU: cpu, cpuAccount: cpu}, p.dirs)
	assert.Len(t, p.Missing, 1)
	assert.ErrorContains(t, p.Missing[Pids], "not mounted")
}
