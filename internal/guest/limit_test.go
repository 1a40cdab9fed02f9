//go:build linux

package guest

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// fakeCgroup opens a plain directory that has the given empty files.
func fakeCgroup(t *testing.T, files ...string) *os.File {
	modes := map[string]fs.FileMode{}
	for _, name := range files {
		modes[name] = 0o644
	}
	cgroup, err := os.Open(makeFiles(t, modes))
	require.NoError(t, err)
	t.Cleanup(func() { cgroup.Close() })
	return cgroup
}

func controlText(t *testing.T, cgroup *os.File, name string) string {
	text, err := os.ReadFile(filepath.Join(cgroup.Name(), name))
	require.NoError(t, err)
	return string(text)
}

func TestOnlyLimitsThatAreSetReachTheCgroup(t *testing.T) {
	cgroup := fakeCgroup(t, "memory.max", "cpu.max")
	require.NoError(t, LimitCgroup(cgroup, provider.Limits{Memory: 1 << 20, CPUs: 1.5}))
	assert.Equal(t, "1048576", controlText(t, cgroup, "memory.max"))
	assert.Equal(t, "150000 100000", controlText(t, cgroup, "cpu.max"))
	assert.ErrorContains(t, LimitCgroup(cgroup, provider.Limits{Processes: 8}), "the pids cgroup controller")
}

func TestMemoryCannotShrinkBelowWhatTheWorkloadHolds(t *testing.T) {
	cgroup := fakeCgroup(t, "memory.max", "memory.stat")
	require.NoError(t, writeControl(cgroup, "memory.stat", "anon 2097152\nfile 99999999\nshmem 1048576\n"))
	a := &agent{forker: &forker{cgroup: cgroup}}
	assert.ErrorIs(t, a.Limit(provider.Limits{Memory: 3<<20 - 1}), provider.ErrLimit)
	assert.Empty(t, controlText(t, cgroup, "memory.max"))
	assert.NoError(t, a.Limit(provider.Limits{Memory: 3 << 20}), "the page cache can be reclaimed")
	assert.Equal(t, "3145728", controlText(t, cgroup, "memory.max"))
}

func TestProcessorsAreChosenFromThoseAvailable(t *testing.T) {
	var available unix.CPUSet
	for _, cpu := range []int{1, 5, 70} {
		available.Set(cpu)
	}
	assert.Equal(t, available, chooseCPUs(available, 8))
	chosen := chooseCPUs(available, 2)
	assert.Equal(t, 2, chosen.Count())
	for _, cpu := range []int{1, 5, 70} {
		chosen.Clear(cpu)
	}
	assert.Zero(t, chosen.Count())
}
